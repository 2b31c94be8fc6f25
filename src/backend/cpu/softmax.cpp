#include "backend/cpu/softmax.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace abyssal::cpu {
namespace {

constexpr int kStateRows = 3;  // visible, largest and total, ahead of the sums.

}  // namespace

int64_t RunningSoftmax::query_floats(int queries, int key_width) {
  return int64_t{key_width} * round_up(queries, kMaxVectorLanes);
}

int64_t RunningSoftmax::state_floats(int queries, int value_width) {
  return query_floats(queries, kStateRows + value_width);
}

QueryBlock RunningSoftmax::block_at(int first_query, float* state) const {
  const int64_t lanes =
      std::min(block_lanes(), round_up(set_.size() - first_query, kernels_.lanes));
  state += int64_t{first_query} * (kStateRows + value_width_);
  return {.lanes = static_cast<int>(lanes),
          .queries = queries_ + int64_t{first_query} * key_width_,
          .visible = reinterpret_cast<int32_t*>(state),
          .largest = state + lanes,
          .total = state + 2 * lanes,
          .sums = state + kStateRows * lanes};
}

void RunningSoftmax::start(const Queries& queries, float* scratch) {
  key_width_ = queries.first.width + queries.second.width;
  queries_ = scratch;
  const float scale = queries.scale;
  for (int first = 0; first < set_.size(); first += block_lanes()) {
    const QueryBlock block = block_at(first, state_);
    std::fill_n(block.largest, block.lanes, std::numeric_limits<float>::lowest());
    std::fill_n(block.total, block.lanes, 0.0F);
    std::fill_n(block.sums, block.lanes * value_width_, 0.0F);
    for (int lane = 0; lane < block.lanes; ++lane) {
      const int query = std::min(first + lane, set_.size() - 1);  // Spare lanes repeat the last.
      const int index = set_.first_index + query / set_.heads;
      block.visible[lane] = set_.segment->cached + index + 1;
      float* out = block.queries + lane;
      for (const Tensor& part : {queries.first, queries.second}) {
        const float* values =
            part.at(set_.segment->first_row + index, set_.first_head + query % set_.heads);
        for (int i = 0; i < part.width; ++i, out += block.lanes) *out = values[i] * scale;
      }
    }
  }
}

void RunningSoftmax::attend(const KeyTile& tile) const {
  for (int first = 0; first < set_.size(); first += block_lanes()) {
    const QueryBlock block = block_at(first, state_);
    KeyTile seen = tile;
    seen.count = std::min(tile.count, block.visible[block.lanes - 1] - tile.first_position);
    if (seen.count > 0) kernels_.attend(block, seen);
  }
}

void RunningSoftmax::merge(float* other_state) const {
  for (int first = 0; first < set_.size(); first += block_lanes()) {
    const QueryBlock ours = block_at(first, state_);
    const QueryBlock theirs = block_at(first, other_state);
    float our_share[2 * kMaxVectorLanes];
    float their_share[2 * kMaxVectorLanes];
    for (int lane = 0; lane < ours.lanes; ++lane) {
      const float largest = std::max(ours.largest[lane], theirs.largest[lane]);
      our_share[lane] = std::exp(ours.largest[lane] - largest);
      their_share[lane] = std::exp(theirs.largest[lane] - largest);
      ours.largest[lane] = largest;
    }
    // The totals lie just before the sums, and merge by the same rule.
    for (int64_t row = 0; row <= value_width_; ++row) {
      float* sums = ours.total + row * ours.lanes;
      const float* terms = theirs.total + row * ours.lanes;
      for (int lane = 0; lane < ours.lanes; ++lane) {
        sums[lane] = sums[lane] * our_share[lane] + terms[lane] * their_share[lane];
      }
    }
  }
}

void RunningSoftmax::finish(Tensor out, Tensor statistics) const {
  for (int query = 0; query < set_.size(); ++query) {
    const int lane = query % block_lanes();
    const QueryBlock block = block_at(query - lane, state_);
    const float factor = 1 / block.total[lane];
    const int row = set_.segment->first_row + set_.first_index + query / set_.heads;
    const int head = set_.first_head + query % set_.heads;
    float* values = out.at(row, head);
    for (int i = 0; i < value_width_; ++i) values[i] = block.sums[i * block.lanes + lane] * factor;
    if (statistics.width == 0) continue;
    statistics.at(row, head)[0] = block.largest[lane];
    statistics.at(row, head)[1] = block.largest[lane] + std::log(block.total[lane]);
  }
}

}  // namespace abyssal::cpu
