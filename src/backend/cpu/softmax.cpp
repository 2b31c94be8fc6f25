#include "backend/cpu/softmax.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace abyssal::cpu {
namespace {

constexpr int kStateRows = 3;  // visible, largest and total, ahead of the sums.

// The first terms are the sums themselves.
void add_weighted(const float* terms, const float* weights, int lanes, bool first, float* sums) {
  if (first) {
    for (int lane = 0; lane < lanes; ++lane) sums[lane] *= weights[lane];
  } else {
    for (int lane = 0; lane < lanes; ++lane) sums[lane] += terms[lane] * weights[lane];
  }
}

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

void RunningSoftmax::finish(const Parts& parts, Tensor out, Tensor statistics) const {
  for (int first = 0; first < set_.size(); first += block_lanes()) {
    const auto part = [&](int i) { return block_at(first, state_ + i * parts.state_stride); };
    const int lanes = part(0).lanes;
    float largest[2 * kMaxVectorLanes];
    float total[2 * kMaxVectorLanes] = {};
    std::copy_n(part(0).largest, lanes, largest);
    for (int i = 1; i < parts.states; ++i) {
      for (int lane = 0; lane < lanes; ++lane)
        largest[lane] = std::max(largest[lane], part(i).largest[lane]);
    }

    float* const sums = part(0).sums;
    for (int i = 0; i < parts.states; ++i) {
      const QueryBlock block = part(i);
      float weights[2 * kMaxVectorLanes];
      for (int lane = 0; lane < lanes; ++lane) {
        weights[lane] = std::exp(block.largest[lane] - largest[lane]);
        total[lane] += weights[lane] * block.total[lane];
      }
      if (parts.states == 1) break;
      for (int at = parts.first_column * lanes; at < parts.end_column * lanes; at += lanes)
        add_weighted(block.sums + at, weights, lanes, i == 0, sums + at);
    }

    for (int lane = 0; lane < std::min(lanes, set_.size() - first); ++lane) {
      const int row = set_.segment->first_row + set_.first_index + (first + lane) / set_.heads;
      const int head = set_.first_head + (first + lane) % set_.heads;
      const float factor = 1 / total[lane];
      for (int i = parts.first_column; i < parts.end_column; ++i)
        out.at(row, head)[i] = sums[i * lanes + lane] * factor;
      if (statistics.width == 0 || parts.first_column > 0) continue;
      statistics.at(row, head)[0] = largest[lane];
      statistics.at(row, head)[1] = largest[lane] + std::log(total[lane]);
    }
  }
}

}  // namespace abyssal::cpu
