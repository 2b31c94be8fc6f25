// `mma` and `ldmatrix`, as work for with_warp().
#pragma once

#include <cstdint>

namespace stand_in {

extern bool damaged;  // If set, every product drops a term.

struct MmaOperands {
  void* sums;  // Four of 32 bits.
  const uint32_t* a;
  uint32_t b[2];
};

void mma_bf16(void* const* lanes);
void mma_f16(void* const* lanes);
void mma_int8(void* const* lanes);

struct MatrixOperands {
  uint16_t row[8];  // What this lane's address points to.
  uint32_t* out;
};

void load_matrices(void* const* lanes);
void load_matrices_transposed(void* const* lanes);

}  // namespace stand_in
