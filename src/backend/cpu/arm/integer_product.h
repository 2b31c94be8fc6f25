// Products of integer weights with int8 inputs on Arm: joins a format's blocks to the inner loop.
#pragma once

#include "backend/cpu/arm/integer_sums.h"
#include "backend/cpu/kernels/integer_blocks.h"

namespace abyssal::cpu {

template <typename Isa, WeightFormat kFormat>
struct ArmIntegerFormat {
  using F = typename Isa::F;

  static constexpr FormatTraits kTraits = traits(kFormat);
  // A table gives signed levels at once.
  static constexpr int kCentre = kTraits.coding == Coding::kLinear ? centre_of(kTraits, false) : 0;
  using Blocks = IntegerBlocks<Isa, kFormat, kCentre>;

  static constexpr bool kQ4 = kFormat == WeightFormat::kQ4;
  static constexpr int kLargest = kTraits.largest_level();
  static constexpr int kRun = Isa::kHasDot     ? 0
                              : kLargest <= 32 ? kQuads / kTraits.parts
                              : kLargest <= 64 ? 4
                                               : 2;
  static constexpr int kBases = kTraits.minima.bits > 0 ? kTraits.parts : 0;
  using Stored = ArmIntegerSums<Isa, ArmArithmetic{kTraits.parts, kBases, kRun}>;
  // A dot product takes whole bytes, so it pays to multiply small codes by their factors while
  // unpacking them. They are negated, since only then do q3_k's fit.
  static constexpr bool kFolds =
      Isa::kHasDot && kTraits.coding == Coding::kLinear && kTraits.bits <= 3;
  using Many = ArmIntegerSums<Isa, ArmArithmetic{kFolds ? 1 : kTraits.parts, kBases, kRun}>;
  using Unpacked = typename Many::Unpacked;
  using Tile = typename Stored::Tile;

  // As many as leave their sums and one block of each in registers.
  static constexpr int kUnpackedInputs = Isa::kHasMatrices ? 4 : Isa::kHasDot ? 3 : 1;
  // Each count of inputs is compiled apart, so formats that take long to decode have one.
  static constexpr bool kLight =
      kFormat == WeightFormat::kMxfp4 || (kTraits.coding == Coding::kLinear && kTraits.bits >= 4);
  static constexpr int kMostStreamedInputs = kLight ? kUnpackedInputs : 1;
  static constexpr int kStreamedSums = kUnpackedInputs * Tile::kVectors;
  static constexpr int kManyInputVectors = Tile::kVectors;
  static constexpr int64_t kInputBytes = sizeof(QuantizedBlock);
  static constexpr int kUnpackedVectors = Tile::kVectors;

  static int64_t offset(const Product& product, int column) {
    return Blocks::offset(product, column);
  }

  static int chunk_columns(const Product& /*product*/) { return Many::kChunkColumns; }

  template <typename Rows>
  struct Block : Blocks::template Block<Rows> {
    ABYSSAL_INLINE int8x16_t levels(int quad, int v, uint8_t centre = kCentre) const {
      return int8x16_t(uint8x16_t(this->codes(quad, v)) - centre);
    }

    // The codes of q4 stay 8 too high, for which an input's `start` makes up.
    template <typename By>
    ABYSSAL_INLINE FourRows rows(int v) const {
      FourRows rows;
      ABYSSAL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad)
        rows.codes[quad] = levels(quad, v, kQ4 ? 0 : kCentre);
      By::arrange(rows);
      return rows;
    }

    ABYSSAL_INLINE F plain_number(int v, int which) const {
      if constexpr (kTraits.parts == 2) {
        if (which == 1) return vcvtq_f32_s32(this->template factor<0>(v));
        if (which == 2) return vcvtq_f32_s32(this->template factor<1>(v));
      }
      if constexpr (kBases > 0) {
        if (which == Stored::kFirstBase) return this->template base<0>(v);
        if (which > 0) return this->template base<kBases - 1>(v);
      }
      return this->scale(v);
    }

    template <typename By>
    ABYSSAL_INLINE F number(int v, int which, int result) const {
      return By::arrange(plain_number(v, which), result);
    }
  };

  template <int kCount>
  struct Packed {
    using Sums = Stored;
    template <int kInputs>
    using Way =
        typename Stored::template WayOf<Isa::kHasMatrices && kInputs % 2 == 0 && (kInputs > 2),
                                        kQ4>;

    ABYSSAL_INLINE Block<Tile> open(const Product& product, int64_t block) const {
      return {{tile, Blocks::place(product, block)}};
    }

    ABYSSAL_INLINE void fetch_ahead(const Block<Tile>& block) const {
      ABYSSAL_UNROLL
      for (int at = 0; at < Blocks::kFetchedBytes; at += kCacheLine)
        prefetch(tile.panels[0] + lookahead.at(block.place().body) + at);
    }

    Tile tile;
    Lookahead lookahead = {};
  };

  ABYSSAL_INLINE static void unpack_vector(const Block<OneVector<Isa>>& block,
                                           typename Many::UnpackedBlock& out, int v) {
    using By = typename Many::Many;
    FourRows rows;
    ABYSSAL_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      rows.codes[quad] = block.levels(quad, 0);
      if constexpr (kFolds) {
        const int32x4_t factors =
            quad < kQuads / 2 ? block.template factor<0>(0) : block.template factor<1>(0);
        const auto in_each_byte = uint8x16_t((uint32x4_t(-factors) & 255) * 0x01010101);
        rows.codes[quad] = int8x16_t(uint8x16_t(rows.codes[quad]) * in_each_byte);
      }
    }
    By::arrange(rows);
    out.codes[v] = rows;
    ABYSSAL_UNROLL
    for (int which = 0; which < Many::kNumbers; ++which) {
      const F number = !kFolds      ? block.plain_number(0, which)
                       : which == 0 ? -block.scale(0)
                                    : block.plain_number(0, which + 2);
      for (int result = 0; result < By::kResults; ++result)
        out.numbers[v][which][result] = By::arrange(number, result);
    }
  }

  static Unpacked unpack(const Tile& tile, const Product& product, int begin, int end) {
    auto* const blocks = reinterpret_cast<typename Many::UnpackedBlock*>(product.scratch);
    for (int v = 0; v < Tile::kVectors; ++v) {
      const OneVector<Isa> rows(tile, v);
      for (int block = begin / kBlockColumns, at = 0; block * kBlockColumns < end; ++block, ++at)
        unpack_vector({{rows, Blocks::place(product, block)}}, blocks[at], v);
    }
    return {blocks};
  }

  template <int kInputs, typename Weights>
  ABYSSAL_INLINE static void accumulate(const Weights& weights, const Tile& tile,
                                        const Product& product, int first_input, int begin,
                                        int end) {
    Weights::Sums::template accumulate<kInputs>(weights, tile, product, first_input, begin, end);
  }
};

}  // namespace abyssal::cpu
