// The lightning indexer: scores of keys, and the exact choice of the best.
#pragma once

#include "backend/cuda/kernels/caches.h"

namespace abyssal::cuda {

// A key's score is its scale times the sum over heads of weight * max(0, query . codes). Unless the
// keys are float32, queries are rounded to 16 bits: FP16 for such keys, and otherwise BF16.
struct Scoring {
  IndexKeys keys;
  Rows rows;
  int heads = 0;
  Operand queries;
  Operand weights;  // [rows, 1, heads].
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
};

void top_k(const Stream& stream, const Rows& rows, Tensor scores, const Selection& out);

// Both steps, for rows of up to `most_keys`. Few enough go at once to bound the scratch.
int64_t selection_scratch_bytes(int rows, int most_keys);
void select_keys(const Stream& stream, Scratch scratch, const Scoring& scoring, int most_keys,
                 const Selection& out);

}  // namespace abyssal::cuda
