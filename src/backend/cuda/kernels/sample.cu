// Top-k, top-p and min-p each keep a prefix of the tokens in falling order, so only the weight of
// the shortest prefix is needed, and the draw is a cut through it. Weights are whole numbers that
// add up to about 2^31, which makes every sum exact in any order.
#include "backend/cuda/kernels/radix.h"
#include "backend/cuda/kernels/sample.h"

namespace abyssal::cuda {
namespace {

template <typename T, typename Term>
__device__ T sum_over(const float* logits, int count, const Term& term) {
  T sum = 0;
#pragma unroll 4
  for (int i = thread(); i < count; i += threads()) sum += term(logits[i]);
  return block_reduce(sum, Sum());
}

__device__ int32_t sample_row(const float* logits, int count, const SamplingParams& draw) {
  uint64_t best = 0;
#pragma unroll 4
  for (int i = thread(); i < count; i += threads()) {
    const uint32_t rank = fabsf(logits[i]) < INFINITY ? rank_of(logits[i]) : UINT32_MAX;
    best = Largest()(best, uint64_t{rank} << 32 | static_cast<uint32_t>(~i));
  }
  best = block_reduce(best, Largest());
  if (best >> 32 == UINT32_MAX) return kNotDrawn;
  if (draw.temperature == 0) return ~static_cast<int32_t>(best);

  const float peak = value_of(best >> 32);
  const auto odds = [&](float logit) { return expf((logit - peak) / draw.temperature); };
  const float unit = 0x1p31F / sum_over<float>(logits, count, odds);
  const auto weight = [&](float logit) { return static_cast<uint32_t>(rintf(odds(logit) * unit)); };
  const auto weighed = [&](int i) { return Item{rank_of(logits[i]), weight(logits[i])}; };

  uint32_t least_rank = 0;
  uint32_t kept = 0;
  if (draw.top_k > 0 && draw.top_k < count) {
    const Cut cut = find_cut(count, draw.top_k, [&](int i) { return Item{rank_of(logits[i]), 1}; });
    least_rank = cut.rank;
    kept = (draw.top_k - cut.above) * weight(value_of(cut.rank));
  }
  kept += sum_over<uint32_t>(
      logits, count, [&](float logit) { return rank_of(logit) > least_rank ? weight(logit) : 0; });
  if (draw.top_p < 1) {
    const uint32_t target = max(static_cast<uint32_t>(ceil(double{draw.top_p} * kept)), 1U);
    const Cut cut = find_cut(count, target, weighed);
    const uint32_t each = weight(value_of(cut.rank));
    kept = cut.above + ((target - cut.above - 1) / each + 1) * each;
  }
  if (draw.min_p > 0) {
    kept = min(kept, sum_over<uint32_t>(logits, count, [&](float logit) {
                 return odds(logit) >= draw.min_p ? weight(logit) : 0;
               }));
  }

  const auto point = min(static_cast<uint32_t>(draw.point * kept), kept - 1);
  const Cut cut = find_cut(count, point + 1, weighed);
  const uint32_t among_ties = (point - cut.above) / weight(value_of(cut.rank));
  const Cut token = find_cut(count, among_ties + 1, [&](int i) {
    return Item{static_cast<uint32_t>(~i), rank_of(logits[i]) == cut.rank ? 1U : 0U};
  });
  return ~static_cast<int32_t>(token.rank);
}

}  // namespace

void sample(const Stream& stream, Tensor logits, const SamplingParams* draws, int32_t* tokens) {
  for_each_head(stream, logits.rows, 1, threads_to_cut(logits.width), kCutBytes,
                [=] __device__(int row, int) {
                  const int32_t token = sample_row(logits.at(row), logits.width, draws[row]);
                  if (thread() == 0) tokens[row] = token;
                });
}

}  // namespace abyssal::cuda
