#pragma once

#include <vector>

#include "core/thread_pool.h"
#include "formats/packed_matrix.h"

namespace abyssal {

// A matrix row by row, for a device that has no use for panels. Every value is kept.
struct PlainMatrix {
  // [heads, rows, columns]: floats and FP8 in their own bits, and q8 and q4 as int8. A block of
  // MXFP4 is 16 bytes, where byte j has the E2M1 codes of columns j and, above that, j + 16. With
  // scales, the columns are padded to whole blocks.
  std::vector<std::byte> codes;
  std::vector<float> scales;  // [heads, rows, blocks], if the format has any.
};

constexpr bool has_plain_form(WeightFormat format) {
  return is_rounded_to(format) || format == WeightFormat::kMxfp4;
}

PlainMatrix make_plain(const PackedMatrix& matrix, ThreadPool& pool);

}  // namespace abyssal
