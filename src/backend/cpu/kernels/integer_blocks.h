// The one step in which the integer formats differ: from the bytes of a block to a code in each
// byte of a vector, and to floats such that
//
//   weight = factor(part) * (code - kCentre) + factor(1) if the format has a minimum
#pragma once

#include "backend/cpu/kernels/product.h"

namespace abyssal::cpu {

constexpr int kQuads = kBlockColumns / 4;  // A lane multiplies four columns at a time.

template <typename Isa, WeightFormat kFormat>
struct IntegerBlocks {
  using F = typename Isa::F;
  using I = typename Isa::I;

  static constexpr IntegerCoding kCoding = kIntegerCodings[static_cast<int>(kFormat)];
  static constexpr int kBits = kCoding.bits;
  static constexpr int kParts = kCoding.parts;
  static constexpr bool kHasMinimum = kCoding.has_minimum;
  static constexpr int kBlockBytes = kCoding.block_bytes;
  static constexpr int kGroupBytes = kCoding.group_bytes;
  static constexpr int kFactors = kParts + (kHasMinimum ? 1 : 0);
  // Sums of 16 bits have room for five-bit codes only if they are centred.
  static constexpr int kCentre = kFormat == WeightFormat::kQ5K ? 16 : kCoding.offset;

  // Offsets in a panel.
  struct Place {
    int64_t group;
    int64_t block;
  };

  ABYSSAL_INLINE static Place place(const Product& product, int64_t block) {
    if constexpr (kGroupBytes == 0) return {block * kBlockBytes, block * kBlockBytes};
    const int shift = __builtin_ctz(product.scale_group / kBlockColumns);
    const int64_t before = (block >> shift) * kGroupBytes;
    return {before + (block >> shift << shift) * kBlockBytes,
            before + kGroupBytes + block * kBlockBytes};
  }

  static int64_t offset(const Product& product, int column) {
    return place(product, column / kBlockColumns).block - kGroupBytes;
  }

  // One of the 32-bit words that each row has in a block.
  template <typename Tile>
  ABYSSAL_INLINE static I word(const Tile& tile, Place place, int v, int64_t index) {
    return read<I>(tile.weights(v, place.block + kBlockScaleBytes + index * kPanelRows * 4, 4));
  }

  template <typename Tile>
  ABYSSAL_INLINE static I codes(const Tile& tile, Place place, int v, int quad) {
    if constexpr (kBits == 8) return word(tile, place, v, quad);
    const I nibbles = Isa::nibbles(word(tile, place, v, quad / 2), quad % 2 == 1);
    if constexpr (kBits == 4) return nibbles;
    constexpr int kTopBits = kBits - 4;
    const I tops = word(tile, place, v, 4 + quad * kTopBits / 8);
    const int at = quad * kTopBits % 8;
    return nibbles | ((at < 4 ? tops << (4 - at) : tops >> (at - 4)) &
                      (kBits == 5 ? 0x10101010 : 0x30303030));
  }

  template <typename Tile>
  ABYSSAL_INLINE static F factor(const Tile& tile, Place place, int v, int which) {
    const auto scaled = [&](int64_t scale, int64_t factor) ABYSSAL_INLINE_LAMBDA {
      const I small = Isa::widen_i8(tile.weights(v, place.block + factor * kPanelRows, 1));
      return Isa::widen_f16(tile.weights(v, place.group + scale * kBlockScaleBytes, 2)) *
             __builtin_convertvector(small, F);
    };
    if constexpr (kGroupBytes == 0) return Isa::widen_f16(tile.weights(v, place.block, 2));
    if (!kHasMinimum || which == 0) return scaled(0, which);
    return kCentre == 0 ? -scaled(1, 1)
                        : Isa::fma(scaled(0, 0), splat<F>(float{kCentre}), -scaled(1, 1));
  }
};

}  // namespace abyssal::cpu
