#include "backend/cuda/expansion.h"

#include <algorithm>

namespace abyssal::cuda {
namespace {

// Room for one head at the longest context in float32, and for more where that is little.
int64_t expanded_bytes(const Limits& limits) {
  const int64_t context = limits.context;
  return std::clamp<int64_t>(1 << 17, context, 16 * context) * round_up(limits.expanded_width, 8) *
         4;
}

int keys_at_once(const Limits& limits) { return std::min(limits.context, 1 << 14); }

Weights from_head(Weights weights, int head) {
  weights.data += head * weights.panel_bytes * weights.layout.panels_per_head();
  return weights;
}

// Fills records of [key | rotary key | value], one for each of the heads from `first_head` on.
void expand(const Stream& stream, Scratch scratch, int step, const Attention& latent,
            const Weights& key_up, const Weights& value_up, int first_head, const Records& out) {
  const int rank = latent.cache.spec.first_width;
  const int heads = out.spec.groups;
  const int64_t size = bytes_of(out.element());
  const Operand all{out.pages.data, out.element(), 0, out.pages.token_stride / size,
                    out.pages.group_stride / size};
  auto* memory = scratch.take<float>(int64_t{step} * rank);
  for (int first = 0; first < out.pages.tokens; first += step) {
    const int count = std::min(step, out.pages.tokens - first);
    const Tensor latents = Tensor::contiguous(memory, count, rank);
    read_records(stream, latent.cache, latent.rows, first, count, 0, 1, Operand::of(latents));
    Operand rotary = all.from(first, 0, key_up.layout.rows);
    rotary.width = latent.cache.spec.second_width;
    read_records(stream, latent.cache, latent.rows, first, count, rank, heads, rotary);
    for (const auto& [weights, column] :
         {std::pair(&key_up, 0), {&value_up, out.spec.first_width}}) {
      Scratch briefly = scratch;
      const Inputs inputs = stage_inputs(stream, briefly, weights->layout.format, latents);
      multiply(stream, {from_head(*weights, first_head), inputs, all.from(first, 0, column)},
               heads);
    }
  }
}

}  // namespace

int64_t expansion_scratch_bytes(const Limits& limits) {
  if (limits.expanded_width == 0) return 0;
  const int64_t latents =
      int64_t{keys_at_once(limits)} * round_up(limits.record_width, kBlockColumns);
  return expanded_bytes(limits) + 4 * latents + Inputs::most_bytes(latents) + Scratch::kSlack;
}

void attend_expanded(const Stream& stream, Scratch scratch, const Limits& limits,
                     const Attention& latent, int length, const Weights& key_up,
                     const Weights& value_up) {
  const RecordSpec& source = latent.cache.spec;
  RecordSpec spec{RecordSpec::Kind::kKeyValue,
                  latent.cache.scaled() ? CacheFormat::kBf16 : source.format, 1,
                  key_up.layout.rows + source.second_width, value_up.layout.rows};
  const int64_t head_bytes = Records::own(spec, 1, length, nullptr).pages.page_stride;
  const int passes =
      static_cast<int>(ceil_div<int64_t>(latent.heads, expanded_bytes(limits) / head_bytes));
  const int step = ceil_div(latent.heads, passes);
  auto* memory = scratch.take<std::byte>(step * head_bytes);
  for (int first = 0; first < latent.heads; first += step) {
    spec.groups = std::min(step, latent.heads - first);
    Records expanded = Records::own(spec, 1, length, memory);
    expanded.pages.count = INT32_MAX;  // Whichever page a row names is this one.
    expanded.pages.page_stride = 0;
    expand(stream, scratch, keys_at_once(limits), latent, key_up, value_up, first, expanded);
    attend(stream, scratch,
           {expanded,
            {latent.rows.data, latent.rows.count, latent.rows.widest},
            spec.groups,
            latent.first.from(0, first),
            latent.second.from(0, first),
            latent.out.from(0, first),
            latent.scale});
  }
}

}  // namespace abyssal::cuda
