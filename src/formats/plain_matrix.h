#pragma once

#include <vector>

#include "core/thread_pool.h"
#include "formats/packed_matrix.h"

namespace abyssal {

// A matrix row by row, for a device that has no use for panels. Every value is kept.
struct PlainMatrix {
  // [heads, rows, columns]: floats and FP8 in their own bits, and q8 and q4 as int8. With scales,
  // the columns are padded with zeros to whole blocks.
  std::vector<std::byte> codes;
  std::vector<float> scales;  // [heads, rows, blocks], if the format has any.
};

// Of a format that is_rounded_to().
PlainMatrix make_plain(const PackedMatrix& matrix, ThreadPool& pool);

}  // namespace abyssal
