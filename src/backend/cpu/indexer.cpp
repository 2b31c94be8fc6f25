#include "backend/cpu/indexer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/tiling.h"
#include "backend/cpu/top_k.h"

namespace abyssal::cpu {
namespace {

constexpr int kRowsAtOnce = 32;
constexpr int kProductFloats = kTileInputs * kTileKeys;

static_assert(kPageTokens == kTileKeys);

// One row's share of the Candidates.
struct RowCandidates {
  RowCandidates(const Candidates& all, int row, int visible) : size(all.block_keys) {
    if (size > 0 && ceil_div(visible, size) > all.blocks.width)
      blocks = std::span(all.blocks.at(row), all.blocks.width);
  }

  bool meet_tile(int tile) const {
    const auto next = std::ranges::lower_bound(blocks, tile * kTileKeys / size);
    return next != blocks.end() && *next * size < (tile + 1) * kTileKeys;
  }

  // These two overwrite the scores.

  void choose(std::span<float> scores) const {
    const auto newest = static_cast<int>((std::ssize(scores) - 1) / size);
    for (int64_t block = 0; block < newest; ++block) {
      float peak = -INFINITY;
      for (const float score : scores.subspan(block * size, size))
        peak = std::isnan(score) ? INFINITY : std::max(peak, score);
      scores[block] = peak;
    }
    if (blocks.size() > 1) top_k(scores.first(newest), blocks.first(blocks.size() - 1));
    blocks.back() = newest;
  }

  void select_within(std::span<float> scores, std::span<int32_t> out) const {
    int count = 0;
    for (const int32_t block : blocks) {
      const int64_t end = std::min<int64_t>((block + 1L) * size, std::ssize(scores));
      for (int key = block * size; key < end; ++key) scores[count++] = scores[key];
    }
    top_k(scores.first(count), out);
    for (int32_t& place : out) place = blocks[place / size] * size + place % size;
  }

  int size;
  std::span<int32_t> blocks;  // Empty: it keeps all.
};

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
                     Tensor head_weights, const Candidates& candidates, IndexTensor out) {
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
      const auto candidates_of = [&](int i) {
        return RowCandidates(candidates, first_row + i, visible_to(first + i));
      };
      // However long the context, given candidates meet only so many tiles.
      const auto is_wanted = [&](int i, int tile) {
        if (!candidates.are_given) return true;
        const RowCandidates own = candidates_of(i);
        return own.blocks.empty() || own.meet_tile(tile);
      };
      score({keys, segment.pages, visible_to(first + rows - 1)},
            queries.slice_rows(first_row, rows), head_weights.slice_rows(first_row, rows), scores,
            is_wanted);
      workers_.pool().run(rows, [&](int i, int) {
        const std::span all(scores.at(i), visible_to(first + i));
        const std::span best(out.at(first_row + i), out.width);
        const RowCandidates own = candidates_of(i);
        if (!own.blocks.empty() && candidates.are_given) return own.select_within(all, best);
        top_k(all, best);
        if (!own.blocks.empty()) own.choose(all);
      });
    }
  }
}

void Indexer::score(const KeyRun& run, Tensor queries, Tensor head_weights, Tensor out) {
  score(run, queries, head_weights, out, [](int, int) { return true; });
}

template <typename IsWanted>
void Indexer::score(const KeyRun& run, Tensor queries, Tensor head_weights, Tensor out,
                    const IsWanted& is_wanted) {
  inputs_.stage(workers_, queries, is_integer(run.keys.layout().format));
  const int tasks = std::min(run.tiles(), 4 * kTasksPerThread * workers_.count());
  workers_.pool().run(tasks, [&](int task, int worker) {
    auto* scratch = reinterpret_cast<std::byte*>(workers_.scratch(worker) + kProductFloats);
    const Share share(run.tiles(), tasks, task);
    for (int index = share.begin; index < share.begin + share.size; ++index) {
      for (int first = 0, end = 0; first < out.rows; first = ++end) {
        while (end < out.rows && is_wanted(end, index)) ++end;
        if (end == first) continue;
        score_tile(run.tile(index, scratch), first, head_weights.slice_rows(first, end - first),
                   out.slice_rows(first, end - first).columns(index * kTileKeys, kTileKeys),
                   worker);
      }
    }
  });
}

// The product's inputs are all heads of all rows. A row's heads are summed in order wherever the
// cuts fall, so its scores don't depend on the other rows.
void Indexer::score_tile(const PackedMatrix& keys, int first_row, Tensor head_weights, Tensor out,
                         int worker) const {
  const int heads = head_weights.width;
  const auto fused = workers_.integers().score_index_keys;
  if (const WeightFormat format = keys.layout.format;
      fused != nullptr && format == WeightFormat::kQ8 && !workers_.has_special(format)) {
    for (int row = 0; row < out.rows; ++row) {
      const QuantizedBlock* query = inputs_.blocks(first_row + row, 0);
      fused({keys.data, keys.layout.panel_bytes(), keys.layout.columns, query,
             inputs_.blocks(first_row + row, 1) - query, head_weights.at(row), heads, out.at(row)});
    }
    return;
  }
  const auto input = [&](int i) {
    return inputs_.for_weights(keys, first_row + i / heads, i % heads);
  };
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
