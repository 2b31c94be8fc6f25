// 32 weights of one row in any integer format. They move between files and panels in this form, so
// no value is ever rounded on the way.
#pragma once

#include <array>

#include "formats/packed_matrix.h"

namespace abyssal {

using Codes = std::array<uint8_t, kBlockColumns>;

struct CodedBlock {
  int get(const Field& field, int index = 0) const;

  // These two are for bits that are still zero.
  void set(const Field& field, int index, int value) {
    const int at = field.at + index * field.stride;
    const uint64_t kept = value & ((uint64_t{1} << field.bits) - 1);
    store(&bits[at / 8], 0, load<uint64_t>(&bits[at / 8]) | kept << at % 8);
  }

  template <WeightFormat kFormat>
  void set_codes(const Codes& codes) {
    constexpr FormatTraits kTraits = traits(kFormat);
    const auto quads = std::bit_cast<std::array<uint32_t, kQuads>>(codes);
    std::array<uint32_t, kTraits.bits> words{};
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto [low, high] = pieces_of(kTraits.bits, quad);
      words[low.word] |= (quads[quad] & low.mask()) << low.at;
      if (high.bits > 0) words[high.word] |= (quads[quad] >> low.bits & high.mask()) << high.at;
    }
    store(&bits[kTraits.bytes], 0, words);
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

// Whether a block with this one's scale and minimum can hold only finite weights.
bool is_finite(WeightFormat format, const CodedBlock& block);

// Moves block `index` of lane `r` of a panel.
class BlockLayout {
 public:
  explicit BlockLayout(const MatrixLayout& layout);

  CodedBlock read(const std::byte* panel, int r, int index) const;
  void write(const CodedBlock& block, std::byte* panel, int r, int index) const;

 private:
  // Offsets in a panel.
  int64_t header(int64_t index) const;
  int64_t body(int64_t index) const;

  const FormatTraits& traits_;
  int span_bits_;  // A header serves 2^this blocks.
  int words_;
  int scale_bytes_;
  int header_bytes_;
  int block_bytes_;
};

}  // namespace abyssal
