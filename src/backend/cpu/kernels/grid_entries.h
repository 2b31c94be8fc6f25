// From the indices of a grid format's block to its codes, as the four words of q4's layout.
#pragma once

#include "backend/cpu/kernels/vector.h"
#include "formats/traits.h"

namespace abyssal::cpu {

template <typename Isa, WeightFormat kFormat>
struct GridEntries {
  using U = typename Isa::U;

  static constexpr FormatTraits kTraits = traits(kFormat);
  static constexpr int kIndexWords = kTraits.entries == 8 ? 2 : 1;
  static constexpr int kTopBits = kTraits.tops.bits;

  // Of one vector of rows.
  struct Indices {
    const std::byte* low[kIndexWords];  // [row][4]: the low bytes.
    U tops;                             // From bit 0 up.
  };

  // The bits of each nibble that are a code's. Permuting leaves anything in the others.
  static constexpr uint32_t kCodeBits = kIndexWords == 1 ? 3 : 7;

  // One load for each entry. Indices that are whole bytes are read where they lie.
  ABYSSAL_INLINE static void gather(const Indices& indices, U (&words)[4]) {
    U pairs[kIndexWords][2];  // Of 16-bit indices: the even entries, and the odd ones.
    ABYSSAL_UNROLL
    for (int i = 0; kTopBits > 0 && i < 2 * kIndexWords; ++i) {
      constexpr uint32_t kTops = ((1U << kTopBits) - 1) * 0x01000100;
      const U tops = indices.tops >> (i / 2 * 4 + i % 2) * kTopBits;
      pairs[i / 2][i % 2] = (read<U>(indices.low[i / 2]) >> i % 2 * 8 & 0x00FF00FF) |
                            ((tops << 8 | tops << (24 - 2 * kTopBits)) & kTops);
    }
    const auto entry = [&](int e) ABYSSAL_INLINE_LAMBDA {
      if constexpr (kTopBits == 0)
        return U(Isa::template gather<uint8_t>(kTraits.grid, indices.low[e / 4] + e % 4));
      const auto* const pair = reinterpret_cast<const std::byte*>(&pairs[e / 4][e % 2]);
      return U(Isa::template gather<uint16_t>(kTraits.grid, pair + (e & 2)));
    };
    // Unrolling takes long to compile, and pays only here.
    if constexpr (kTopBits > 0 && kIndexWords == 1) {
      ABYSSAL_UNROLL
      for (int w = 0; w < 4; ++w) words[w] = entry(w);
    } else {
#pragma GCC unroll 1
      for (int w = 0; w < 4; ++w)
        words[w] = kIndexWords == 1 ? entry(w) : entry(2 * w) | entry(2 * w + 1) << 4;
    }
  }

  // All indices of a word at once, in each of the grid's two planes, 128 entries at a time. The
  // vectors go together so that each part of the grid is loaded once.
  template <int kVectors>
  ABYSSAL_INLINE static void permute(const Indices (&indices)[kVectors], U (&words)[kVectors][4]) {
    constexpr int kSize = 256 << kTopBits;
    constexpr int kCount = kVectors * kIndexWords;
    U planes[kCount][2];
    U parts[kCount];  // In each byte, the index's eighth bit and below that its top.
    ABYSSAL_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const Indices& own = indices[i / kIndexWords];
      planes[i][0] = planes[i][1] = read<U>(own.low[i % kIndexWords]);
      parts[i] = planes[i][0] & 0x80808080;
      if constexpr (kTopBits > 0) {
        const uint32_t starts = (0x03020100 + i % kIndexWords * 0x04040404) * kTopBits;
        parts[i] |= Isa::bytes_from(own.tops, starts) & ((1U << kTopBits) - 1) * 0x01010101;
      }
    }
    ABYSSAL_UNROLL
    for (int part = 0; part < kSize / 128; ++part) {
      const uint8_t* first = kTraits.grid_planes + 128L * part;
      const U table[] = {read<U>(first), read<U>(first + 64), read<U>(first + kSize),
                         read<U>(first + kSize + 64)};
      ABYSSAL_UNROLL
      for (int i = 0; i < kCount; ++i) {
        const auto here = Isa::equal_bytes(parts[i], part % 2 << 7 | part / 2);
        planes[i][0] = Isa::permute_where(here, table[0], table[1], planes[i][0]);
        planes[i][1] = Isa::permute_where(here, table[2], table[3], planes[i][1]);
      }
    }
    ABYSSAL_UNROLL
    for (int i = 0; i < 2 * kCount; ++i) {
      const U two = Isa::zip_bytes(planes[i / 2][0], planes[i / 2][1], i % 2 == 1);
      if constexpr (kIndexWords == 1) {
        words[i / 2][i % 2 * 2] = Isa::bytes_from(two, 0x0A080200);
        words[i / 2][i % 2 * 2 + 1] = Isa::bytes_from(two, 0x1A181210);
      } else {
        words[i / 4][i % 4] = Isa::select_bits(0x0F0F0F0F, Isa::bytes_from(two, 0x0C080400),
                                               Isa::bytes_from(two, 0x1814100C));
      }
    }
  }
};

}  // namespace abyssal::cpu
