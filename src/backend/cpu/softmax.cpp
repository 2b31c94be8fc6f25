#include "backend/cpu/softmax.h"

#include <algorithm>
#include <cmath>
#include <limits>

namespace abyssal::cpu {
namespace {

constexpr int kMaxBlockLanes = 2 * kMaxVectorLanes;
constexpr int kStateRows = 3;  // visible, largest and total, ahead of the sums.

// Leaves out the keys that even the block's last query doesn't see.
template <typename Tile>
void attend_visible(void (*kernel)(const QueryBlock&, const Tile&), const QueryBlock& block,
                    Tile tile) {
  tile.count = std::min(tile.count, block.visible[block.lanes - 1] - tile.first_position);
  if (tile.count > 0) kernel(block, tile);
}

}  // namespace

int64_t RunningSoftmax::query_floats(int queries, int key_width) {
  return int64_t{key_width} * round_up(queries, kMaxVectorLanes);
}

int64_t RunningSoftmax::state_floats(int queries, int value_width) {
  return query_floats(queries, kStateRows + value_width);
}

QueryBlock RunningSoftmax::block_at(int first_query, float* state) const {
  const int64_t lanes = std::min(block_lanes(), round_up(set_.size() - first_query, floats_.lanes));
  state += int64_t{first_query} * (kStateRows + value_width_);
  return {.lanes = static_cast<int>(lanes),
          .count = std::min(block_lanes(), set_.size() - first_query),
          .queries = queries_ + int64_t{first_query} * key_width_,
          .visible = reinterpret_cast<int32_t*>(state),
          .largest = state + lanes,
          .total = state + 2 * lanes,
          .sums = state + kStateRows * lanes};
}

void RunningSoftmax::start(const Queries& queries, bool causal, float* scratch) {
  key_width_ = queries.first.width + queries.second.width;
  causal_ = causal;
  queries_ = scratch;
  for (int first = 0; first < set_.size(); first += block_lanes()) {
    const QueryBlock block = block_at(first, state_);
    float* out = block.queries;
    for (const Tensor& part : {queries.first, queries.second}) {
      const float* rows[kMaxBlockLanes];
      for (int lane = 0; lane < block.lanes; ++lane)
        rows[lane] = row_of(part, first + std::min(lane, block.count - 1));
      floats_.rows_to_lanes(rows, block.lanes, part.width, queries.scale, out);
      out += int64_t{part.width} * block.lanes;
    }
    if (integers_ != nullptr) integers_->round_queries(block, key_width_);
  }
  restart(state_);
}

void RunningSoftmax::restart(float* state) {
  state_ = state;
  for (int first = 0; first < set_.size(); first += block_lanes()) {
    const QueryBlock block = block_at(first, state_);
    for (int lane = 0; lane < block.lanes; ++lane) {
      const int row = (first + std::min(lane, block.count - 1)) / set_.heads;
      block.visible[lane] = causal_ ? set_.segment->cached + set_.first_index + row + 1 : INT32_MAX;
    }
    std::fill_n(block.largest, block.lanes, std::numeric_limits<float>::lowest());
    std::fill_n(block.total, block.lanes, 0.0F);
    std::fill_n(block.sums, block.lanes * value_width_, 0.0F);
  }
}

void RunningSoftmax::attend(const KeyTile& tile) const {
  for (int first = 0; first < set_.size(); first += block_lanes())
    attend_visible(floats_.attend, block_at(first, state_), tile);
}

void RunningSoftmax::attend(IntegerTile tile) const {
  RecordQueue& next = *tile.next;
  for (int first = 0; first < set_.size(); first += block_lanes()) {
    const QueryBlock block = block_at(first, state_);
    tile.quota = next.count * (first + block.count) / set_.size() - next.done;
    attend_visible(integers_->attend, block, tile);
  }
  integers_->round_records(next);
}

void RunningSoftmax::finish(const Parts& parts, const Queries& queries, Tensor out) const {
  const Tensor max_and_lse = queries.max_and_lse;
  for (int first = 0; first < set_.size(); first += block_lanes()) {
    const auto part = [&](int i) { return block_at(first, state_ + i * parts.state_stride); };
    const int lanes = part(0).lanes;
    float largest[kMaxBlockLanes];
    float total[kMaxBlockLanes] = {};
    std::copy_n(part(0).largest, lanes, largest);
    for (int i = 1; i < parts.states; ++i) {
      for (int lane = 0; lane < lanes; ++lane)
        largest[lane] = std::max(largest[lane], part(i).largest[lane]);
    }

    const int count = part(0).count;
    const int width = parts.end_column - parts.first_column;
    const int offset = parts.first_column * (integers_ != nullptr ? 1 : lanes);
    float* const sums = part(0).sums + offset;
    for (int i = 0; i < parts.states; ++i) {
      const QueryBlock block = part(i);
      float weights[kMaxBlockLanes] = {};
      for (int lane = 0; lane < count; ++lane) {
        weights[lane] = std::exp(block.largest[lane] - largest[lane]);
        total[lane] += weights[lane] * block.total[lane];
      }
      if (integers_ == nullptr) {
        floats_.add_weighted(block.sums + offset, weights, lanes, width, i == 0, sums);
        continue;
      }
      for (int64_t lane = 0, at = 0; lane < count; ++lane, at += value_width_)
        floats_.add_scaled(block.sums + offset + at, weights[lane], width, i == 0, sums + at);
    }

    float factors[kMaxBlockLanes] = {};
    float* rows[kMaxBlockLanes];
    for (int lane = 0; lane < count; ++lane) {
      if (queries.sinks.width > 0) {  // If this overflows, the result is rightly zero.
        const int head = set_.first_head + (first + lane) % set_.heads;
        total[lane] += std::exp(queries.sinks.data[head] - largest[lane]);
      }
      factors[lane] = 1 / total[lane];
      rows[lane] = row_of(out, first + lane) + parts.first_column;
      if (max_and_lse.width == 0 || parts.first_column > 0) continue;
      row_of(max_and_lse, first + lane)[0] = largest[lane];
      row_of(max_and_lse, first + lane)[1] = largest[lane] + std::log(total[lane]);
    }
    if (integers_ == nullptr) {
      floats_.lanes_to_rows(sums, lanes, width, factors, rows, count);
      continue;
    }
    for (int64_t lane = 0; lane < count; ++lane)
      floats_.add_scaled(sums + lane * value_width_, factors[lane], width, true, rows[lane]);
  }
}

}  // namespace abyssal::cpu
