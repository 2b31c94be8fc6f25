#include "backend/cpu/indexer.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/tiling.h"
#include "backend/cpu/top_k.h"

namespace abyssal::cpu {
namespace {

constexpr int kRowsAtOnce = 32;
constexpr int kProductFloats = kTileInputs * kTileKeys;

static_assert(kPageTokens == kTileKeys);

}  // namespace

int Indexer::stride_for(const Limits& limits) {
  return limits.indexed ? round_up(limits.context, kPageTokens) : 0;
}

int64_t Indexer::scratch_bytes(const Limits& limits) {
  return int64_t{stride_for(limits)} * kRowsAtOnce * sizeof(float);
}

int64_t Indexer::worker_floats(const Limits& limits) {
  return kProductFloats + kTileKeys * round_up(limits.record_width, kBlockColumns);
}

void Indexer::reserve(const Limits& limits) {
  stride_ = stride_for(limits);
  scores_ = Mapping(scratch_bytes(limits));
}

void Indexer::select(const IndexKeys& keys, std::span<const Segment> segments, Tensor queries,
                     Tensor head_weights, IndexTensor out) {
  const RecordSpec& spec = keys.spec();
  for (const Segment& segment : segments) {
    const auto visible_to = [&](int index) { return spec.records_in(segment.cached + index + 1); };
    // Rows that see no more than they may keep need no scores.
    int unscored = 0;
    for (; unscored < segment.rows && visible_to(unscored) <= out.width; ++unscored) {
      int32_t* positions = out.at(segment.first_row + unscored);
      std::iota(positions, positions + visible_to(unscored), 0);
    }

    for (int first = unscored; first < segment.rows; first += kRowsAtOnce) {
      const int rows = std::min(kRowsAtOnce, segment.rows - first);
      const int first_row = segment.first_row + first;
      const Tensor scores = Tensor::contiguous(scores_.as<float>(), rows, stride_);
      score({keys, segment.pages, visible_to(first + rows - 1)},
            queries.slice_rows(first_row, rows), head_weights.slice_rows(first_row, rows), scores);
      workers_.pool().run(rows, [&](int i, int) {
        top_k({scores.at(i), scores.at(i) + visible_to(first + i)},
              {out.at(first_row + i), out.at(first_row + i) + out.width});
      });
    }
  }
}

void Indexer::score(const KeyRun& run, Tensor queries, Tensor head_weights, Tensor out) {
  inputs_.stage(workers_, queries, is_integer(run.keys.layout().format));
  const int tasks = std::min(run.tiles(), 4 * kTasksPerThread * workers_.count());
  workers_.pool().run(tasks, [&](int task, int worker) {
    auto* scratch = reinterpret_cast<std::byte*>(workers_.scratch(worker) + kProductFloats);
    const Share share(run.tiles(), tasks, task);
    for (int index = share.begin; index < share.begin + share.size; ++index) {
      score_tile(run.tile(index, scratch), head_weights, out.columns(index * kTileKeys, kTileKeys),
                 worker);
    }
  });
}

// The product's inputs are all heads of all rows. A row's heads are summed in order wherever the
// cuts fall, so its scores don't depend on the other rows.
void Indexer::score_tile(const PackedMatrix& keys, Tensor head_weights, Tensor out,
                         int worker) const {
  const int heads = head_weights.width;
  const auto fused = workers_.integers().score_index_keys;
  if (const WeightFormat format = keys.layout.format;
      fused != nullptr && format == WeightFormat::kQ8 && !workers_.has_special(format)) {
    for (int row = 0; row < out.rows; ++row) {
      fused({keys.data, keys.layout.panel_bytes(), keys.layout.columns, inputs_.blocks(row, 0),
             inputs_.blocks(row, 1) - inputs_.blocks(row, 0), head_weights.at(row), heads,
             out.at(row)});
    }
    return;
  }
  const auto input = [&](int i) { return inputs_.for_weights(keys, i / heads, i % heads); };
  float* products = workers_.scratch(worker);
  for (int first = 0, inputs = out.rows * heads; first < inputs; first += kTileInputs) {
    const int end = std::min(first + kTileInputs, inputs);
    workers_.multiply(worker, keys, 0, {first, end - first, 0, keys.layout.panels()}, input,
                      products, kTileKeys);
    for (int i = first, count = 0; i < end; i += count) {
      const int row = i / heads;
      const int head = i % heads;
      count = std::min(heads - head, end - i);
      if (head == 0) std::fill_n(out.at(row), kTileKeys, 0.0F);
      workers_.floats().add_rectified(products + int64_t{i - first} * kTileKeys,
                                      head_weights.at(row) + head, count, out.at(row));
    }
  }
}

}  // namespace abyssal::cpu
