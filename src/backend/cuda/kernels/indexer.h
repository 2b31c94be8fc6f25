// The lightning indexer: scores of keys, and the exact choice of the best.
#pragma once

#include "backend/cuda/kernels/caches.h"

namespace abyssal::cuda {

// Operations::select_in_levels' candidates.
struct BlockLists {
  IndexTensor blocks;
  int block_keys = 0;          // 0: there are none.
  const Row* whole = nullptr;  // The rows, with all the keys that they see.

  BlockLists from(int first, int count) const {
    return block_keys > 0 ? BlockLists{blocks.slice_rows(first, count), block_keys, whole + first}
                          : *this;
  }

  constexpr int blocks_seen(int row) const { return ceil_div(whole[row].keys, block_keys); }
  constexpr bool has_list(int row) const {
    return block_keys > 0 && blocks_seen(row) > blocks.width;
  }
  // How many keys a row's list holds. Its last block is the newest, and may be short.
  constexpr int keys_of(int row) const {
    return whole[row].keys - (has_list(row) ? (blocks_seen(row) - blocks.width) * block_keys : 0);
  }
  constexpr int position_of(int row, int key) const {
    return has_list(row) ? blocks.at(row)[key / block_keys] * block_keys + key % block_keys : key;
  }
};

// A key's score is its scale times the sum over heads of weight * max(0, query . codes). Unless the
// keys are float32, queries are rounded to 16 bits: FP16 for such keys, and otherwise BF16.
struct Scoring {
  IndexKeys keys;
  Rows rows;
  int heads = 0;
  Operand queries;
  Operand weights;         // [rows, 1, heads].
  BlockLists within = {};  // If there are any, keys are numbered through them, and no rows share.
};

int64_t scoring_scratch_bytes(int rows);
// Writes each row's scores at their positions, or if `packed` from column 0. Other columns stay.
void score_keys(const Stream& stream, Scratch scratch, const Scoring& scoring, Tensor out,
                bool packed = false);

// Each row's `positions.width` best keys. Ties go to the lowest positions, and NaN counts as
// infinity.
struct Selection {
  IndexTensor positions;  // In rising order. A row that has fewer keys leaves the rest alone.
  // Instead, by falling score, and padded with -1. Then `scores` gets theirs, unless it is empty.
  bool best_first = false;
  Operand scores = {};
  BlockLists best_blocks = {};  // If there are any, they are chosen too.
};

void top_k(const Stream& stream, const Rows& rows, Tensor scores, const Selection& out);

// Both steps, for rows of up to `most_keys`. Few enough go at once to bound the scratch. Rows and
// results are in positions, also where the scoring is within lists.
int64_t selection_scratch_bytes(int rows, int most_keys);
void select_keys(const Stream& stream, Scratch scratch, const Scoring& scoring, int most_keys,
                 const Selection& out);

}  // namespace abyssal::cuda
