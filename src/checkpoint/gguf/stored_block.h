// A block as a GGUF file has it, and the ways in which its types pack their bits.
#pragma once

#include "formats/coded_block.h"

namespace abyssal::gguf {

// The codes of 32 columns, while they are put together.
struct Quads {
  Quads operator|(Quads other) const {
    for (int quad = 0; quad < kQuads; ++quad) other.words[quad] |= words[quad];
    return other;
  }
  Quads operator<<(int shift) const {
    Quads moved = *this;
    for (uint32_t& word : moved.words) word <<= shift;
    return moved;
  }
  operator Codes() const { return std::bit_cast<Codes>(words); }

  std::array<uint32_t, kQuads> words;
};

// Every `at` is an offset in bytes.
struct StoredBlock {
  int u8(int at) const { return load<uint8_t>(bytes + at); }
  int u16(int at) const { return load<uint16_t>(bytes + at); }
  uint32_t u32(int at) const { return load<uint32_t>(bytes + at); }

  // Field `index` of an array of fields of 1, 2 or 4 bits.
  int field(int at, int bits, int index) const {
    return u8(at + index * bits / 8) >> index * bits % 8 & ((1 << bits) - 1);
  }

  // Field `index` of each of four bytes.
  uint32_t quad(int at, int bits, int index) const {
    return u32(at) >> index * bits & CodePiece{.bits = bits}.mask();
  }

  // Runs of 32 bytes, in which each field of the bytes serves one block.
  Quads planes(int at, int bits, int block) const {
    Quads out;
    for (int q = 0; q < kQuads; ++q)
      out.words[q] = quad(at + block * bits / 8 * 32 + 4 * q, bits, block % (8 / bits));
    return out;
  }

  // Runs of 16 bytes, whose low nibbles are the first half of a block.
  Quads nibbles(int at, int block = 0) const {
    Quads out;
    for (int q = 0; q < kQuads; ++q) out.words[q] = quad(at + 16 * block + q % 4 * 4, 4, q / 4);
    return out;
  }

  const std::byte* bytes;
  int row;  // Among those that are interleaved.
};

// Calls decode(block number, block) for the eight blocks of 256 columns.
template <typename Decode>
void for_eight(CodedBlock* out, uint32_t scale, const Decode& decode) {
  for (int b = 0; b < 8; ++b) {
    out[b].scale = scale;
    decode(b, out[b]);
  }
}

}  // namespace abyssal::gguf
