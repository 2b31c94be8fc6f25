// Shares the keys of a batch evenly among a fixed number of blocks, whatever the lengths are.
//
// Rows that have one page table go in spans, which read each tile of keys once for all their rows.
// The spans' costs are laid end to end, and that line is cut into equal parts. So at most the first
// and the last span of a part are shared with others.
#pragma once

#include "backend/cuda/kernels/operand.h"
#include "backend/cuda/kernels/plan_cache.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

struct Span {
  int first_row = 0;
  int rows = 0;
  int first_key = 0;
  int end_key = 0;
};

// The tiles of one span that fall to one part.
struct Piece {
  Span span;
  int first_tile;
  int end_tile;
  int first_part;  // Of those that share the span.
  int last_part;
};

struct Plan {
  static constexpr int kSetupCost = 4;  // Of a span, in tiles: its queries and its results.
  static constexpr int kLeastShare = 8;

  Rows rows;
  int span_rows;
  int most_keys;  // That a row reads.
  int tile_keys;
  int parts;
  int lead_keys = 0;               // That every row reads before those.
  int64_t* cost_before = nullptr;  // [rows + 1]. A span's cost is its first row's.

  // Fills `cost_before`, from the rows as they are when the stream gets there.
  void make(const Stream& stream, Scratch& scratch, PlanCache* cache = nullptr);

  __device__ int keys_of(int row) const { return lead_keys + min(rows.data[row].keys, most_keys); }

  // It has no rows unless one starts there.
  __device__ Span span_at(int row) const {
    const int place = rows.data[row].rank % span_rows;
    if (place != 0 && row != 0) return {};
    Span span{row, min(min(span_rows - place, rows.data[row].left), rows.count - row), INT32_MAX,
              0};
    for (int member = row; member < row + span.rows; ++member) {
      span.first_key = min(span.first_key, rows.data[member].first_key);
      span.end_key = max(span.end_key, keys_of(member));
    }
    return span;
  }

  // A span without keys still gets a tile, so that someone writes its results.
  __device__ int cost_of(const Span& span) const {
    if (span.rows == 0) return 0;
    return kSetupCost + max(ceil_div(span.end_key - span.first_key, tile_keys), 1);
  }

  // Calls body(piece) for each of a part's, in order, or for no more than the first `most`.
  template <typename Body>
  __device__ void for_each_piece(int part, const Body& body, int most = INT32_MAX) const {
    const int64_t share = max(ceil_div(cost_before[rows.count], parts), int64_t{kLeastShare});
    const int64_t begin = part * share;
    int row = 0;
    for (int past = rows.count + 1; past - row > 1;) {
      const int middle = (row + past) / 2;
      if (cost_before[middle] <= begin) {
        row = middle;
      } else {
        past = middle;
      }
    }
    for (; row < rows.count && most > 0; --most) {
      const int64_t tiles_begin = cost_before[row] + kSetupCost;
      const int64_t tiles_end = cost_before[row + 1];
      if (tiles_begin >= begin + share) return;
      const Span span = span_at(row);
      body(Piece{span, static_cast<int>(max(begin, tiles_begin) - tiles_begin),
                 static_cast<int>(min(begin + share, tiles_end) - tiles_begin),
                 static_cast<int>(tiles_begin / share), static_cast<int>((tiles_end - 1) / share)});
      row += span.rows;
    }
  }
};

// How many blocks the device runs at once, if each thread takes the most registers there are.
inline int resident_blocks(const Card& device, int threads, int shared_bytes) {
  constexpr int kReservedBytes = 1024;  // For each block, by the driver.
  const int by_memory = device.shared_per_processor / (shared_bytes + kReservedBytes);
  return device.processors * std::clamp(by_memory, 1, 256 / threads);
}

}  // namespace abyssal::cuda
