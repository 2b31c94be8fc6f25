// 32 weights of one row in any integer format. They move between files and panels in this form, so
// no value is ever rounded on the way.
#pragma once

#include <array>

#include "core/packed_matrix.h"

namespace abyssal {

constexpr const IntegerCoding& coding_of(WeightFormat format) {
  return kIntegerCodings[static_cast<int>(format)];
}

// A weight is scale * factor * (code - offset) - minimum * second factor. Without a minimum, each
// factor serves half of the block. Formats without groups leave the factors at 1.
struct CodedBlock {
  std::array<uint8_t, kBlockColumns> codes{};
  uint16_t scale = 0;  // These two are F16, and the same in all blocks of a group.
  uint16_t minimum = 0;
  std::array<int8_t, 2> factors = {1, 1};
};

std::array<float, kBlockColumns> values_of(WeightFormat format, const CodedBlock& block);

// Block `index` of lane `r` of a panel.
CodedBlock read_block(const MatrixLayout& layout, const std::byte* panel, int r, int index);
void write_block(const MatrixLayout& layout, const CodedBlock& block, std::byte* panel, int r,
                 int index);

}  // namespace abyssal
