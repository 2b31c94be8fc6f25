// 32 weights of one row in any integer format. They move between panels of different shapes in this
// form, so no value is ever rounded on the way.
#pragma once

#include <array>

#include "formats/block_decoder.h"

namespace abyssal {

struct CodedBlock {
  int get(const Field& field, int index = 0) const;

  // For bits that are still zero.
  void set(const Field& field, int index, int value) {
    const int at = field.at + index * field.stride;
    const uint64_t kept = value & ((uint64_t{1} << field.bits) - 1);
    store(&bits[at / 8], 0, load<uint64_t>(&bits[at / 8]) | kept << at % 8);
  }

  std::array<std::byte, 40> bits{};  // With room to read eight bytes at any field.
  uint32_t scale = 0;                // These two as stored, and the same throughout their span.
  uint16_t minimum = 0;
};

// A block taken apart: a weight is scale * level + base, with the two floats of its half.
struct Levels {
  static constexpr int kHalf = kBlockColumns / 2;

  float value(int column) const {
    return scales[column / kHalf] * static_cast<float>(levels[column]) + bases[column / kHalf];
  }

  std::array<int8_t, kBlockColumns> levels;
  std::array<float, 2> scales;
  std::array<float, 2> bases;
};

Levels levels_of(WeightFormat format, const CodedBlock& block);

// The blocks of some rows of a panel, [row][block].
void read_coded_blocks(const MatrixLayout& layout, const std::byte* panel, int first_row, int rows,
                       CodedBlock* out);

// Moves block `index` of lane `r` of a panel.
class BlockLayout {
 public:
  explicit BlockLayout(const MatrixLayout& layout);

  CodedBlock read(const std::byte* panel, int r, int index) const;
  void write(const CodedBlock& block, std::byte* panel, int r, int index) const;

 private:
  const FormatTraits& traits_;
  BlockPlaces places_;
  int words_;
  int scale_bytes_;
};

}  // namespace abyssal
