// Blocks as a GGUF file has them, and the ways in which its types pack their bits.
#pragma once

#include "formats/panel_writer.h"

namespace abyssal::gguf {

// The blocks at one place in four rows. Every `at` is an offset in bytes, and each result has a
// lane for each row. Up to 15 bytes past a block are loaded. Decoders ask again for what they need:
// with their offsets known, the compiler loads and transposes each 16 bytes once.
struct StoredBlock {
  ABYSSAL_INLINE RowWords u32(int at) const {
    const int first = at - (at & ~3) % 16;
    return Transposed<uint32_t>(bytes + first, stride).lines[(at - first) / 4];
  }
  ABYSSAL_INLINE RowWords u16(int at) const { return u32(at & ~3) >> at % 4 * 8 & 0xFFFF; }
  ABYSSAL_INLINE RowWords u8(int at) const { return field(at, 8, 0); }

  // Field `index` of an array of fields of 1, 2, 4 or 8 bits.
  ABYSSAL_INLINE RowWords field(int at, int bits, int index) const {
    const int bit = 8 * at + index * bits;
    return u32(bit / 32 * 4) >> bit % 32 & ((1U << bits) - 1);
  }

  // Field `index` of each of the four bytes of word `word` of a run that starts at `at`.
  ABYSSAL_INLINE RowWords quad(int at, int word, int bits, int index) const {
    const Transposed<uint32_t> four(bytes + at + word / 4 * 16L, stride);
    return four.lines[word % 4] >> index * bits & CodePiece{.bits = bits}.mask();
  }

  // Runs of 32 bytes, in which each field of the bytes serves one block.
  ABYSSAL_INLINE RowQuads planes(int at, int bits, int block) const {
    RowQuads out;
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q)
      out.words[q] = quad(at + block * bits / 8 * 32, q, bits, block % (8 / bits));
    return out;
  }

  // Runs of 16 bytes, whose low nibbles are the first half of a block.
  ABYSSAL_INLINE RowQuads nibbles(int at, int block = 0) const {
    RowQuads out;
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) out.words[q] = quad(at + 16 * block, q % 4, 4, q / 4);
    return out;
  }

  // Where a type interleaves the four rows in one block: a T of each, side by side.
  template <typename T>
  ABYSSAL_INLINE RowWords across(int at) const {
    return RowWords{load<T>(bytes + at, 0), load<T>(bytes + at, 1), load<T>(bytes + at, 2),
                    load<T>(bytes + at, 3)};
  }

  const std::byte* bytes;
  int64_t stride;
};

}  // namespace abyssal::gguf
