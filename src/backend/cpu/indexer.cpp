#include "backend/cpu/indexer.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/tiling.h"
#include "backend/cpu/top_k.h"

namespace abyssal::cpu {
namespace {

constexpr int kRowsAtOnce = 32;

static_assert(kMaxIndexHeads <= kTileInputs && kPageTokens == kTileKeys);

}  // namespace

int64_t Indexer::stride_for(const Limits& limits) {
  return limits.indexed ? round_up(limits.context, kPageTokens) : 0;
}

int64_t Indexer::scratch_bytes(const Limits& limits) {
  return kRowsAtOnce * stride_for(limits) * int64_t{sizeof(float)};
}

void Indexer::reserve(const Limits& limits) {
  stride_ = stride_for(limits);
  scores_ = Mapping(scratch_bytes(limits));
}

void Indexer::select(const HostIndexCache& keys, std::span<const Segment> segments, Tensor queries,
                     Tensor head_weights, IndexTensor out) {
  inputs_.stage(workers_, queries, is_integer(keys.layout().format));
  for (const Segment& segment : segments) {
    // Rows that see no more than they may keep need no scores.
    const int unscored = std::clamp(out.width - segment.cached, 0, segment.rows);
    for (int index = 0; index < unscored; ++index) {
      int32_t* positions = out.at(segment.first_row + index);
      std::iota(positions, positions + segment.cached + index + 1, 0);
    }

    for (int first = unscored; first < segment.rows; first += kRowsAtOnce) {
      const int rows = std::min(kRowsAtOnce, segment.rows - first);
      const int first_row = segment.first_row + first;
      const int pages = ceil_div(segment.cached + first + rows, kPageTokens);
      const int tasks = std::min(pages, 4 * kTasksPerThread * workers_.count());
      workers_.pool().run(tasks, [&](int task, int worker) {
        const Share share(pages, tasks, task);
        for (int page = share.begin; page < share.begin + share.size; ++page) {
          score_page(keys.page(segment, page), page, first_row,
                     head_weights.slice_rows(first_row, rows), worker);
        }
      });
      workers_.pool().run(rows, [&](int i, int) {
        const int visible = segment.cached + first + i + 1;
        top_k({scores(i), scores(i) + visible},
              {out.at(first_row + i), out.at(first_row + i) + out.width});
      });
    }
  }
}

void Indexer::score_page(const PackedMatrix& keys, int page, int first_row, Tensor head_weights,
                         int worker) const {
  const int heads = head_weights.width;
  const auto input = [&](int i) {
    return inputs_.for_weights(keys, first_row + i / heads, i % heads);
  };
  float* products = workers_.scratch(worker);
  for (int first = 0, rows = 0; first < head_weights.rows; first += rows) {
    rows = std::min(kTileInputs / heads, head_weights.rows - first);
    workers_.multiply(worker, keys, 0, {first * heads, rows * heads, 0, keys.layout.panels()},
                      input, products, kPageTokens);
    for (int i = 0; i < rows; ++i) {
      workers_.floats().sum_rectified(products + int64_t{i} * heads * kPageTokens,
                                      head_weights.at(first + i), heads,
                                      scores(first + i) + int64_t{page} * kPageTokens);
    }
  }
}

}  // namespace abyssal::cpu
