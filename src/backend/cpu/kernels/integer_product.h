// Products of integer weights with int8 inputs on x86: joins a format's blocks to the inner loop.
#pragma once

#include "backend/cpu/kernels/integer_blocks.h"
#include "backend/cpu/kernels/integer_sums.h"
#include "backend/cpu/kernels/quantize.h"

namespace abyssal::cpu {

consteval Arithmetic arithmetic_of(const FormatTraits& format, bool narrow_sums) {
  const int centre = centre_of(format, narrow_sums);
  const int whole = kQuads / format.parts;
  // Half a lane has room for 16 products of 16 and 127.
  const int run = !narrow_sums || centre <= 16 || centre > 64 ? whole : centre == 32 ? 4 : 1;
  return {centre,
          narrow_sums && centre > 64 ? 2 : 1,
          run,
          format.parts,
          format.minima.bits > 0 ? format.parts : 0,
          format.parts == 2 && !narrow_sums && centre > 4};
}

template <typename Isa, WeightFormat kFormat>
struct IntegerFormat {
  using F = typename Isa::F;
  using I = typename Isa::I;
  using U = typename Isa::U;

  static constexpr Arithmetic kStored = arithmetic_of(traits(kFormat), Isa::kNarrowSums);
  using Blocks = IntegerBlocks<Isa, kFormat, kStored.centre, kStored.planes>;
  static constexpr FormatTraits kTraits = Blocks::kTraits;
  // A fused dot product takes whole bytes, so it pays to multiply small codes by their factors
  // while unpacking them. They are negated, since only then do q3_k's fit.
  static constexpr bool kFolds =
      !Isa::kNarrowSums && kTraits.coding == Coding::kLinear && kTraits.bits <= 3;
  using Many =
      IntegerSums<Isa, kFolds ? Arithmetic{128, 1, kQuads, 1, kStored.bases, false} : kStored>;
  using Unpacked = typename Many::Unpacked;

  // Each count of inputs is compiled apart, so the longer a format takes to decode, the fewer it
  // streams. With a fused dot product and 32 registers, most decoding hides behind the arithmetic.
  // That matters most where a prompt gives each of many experts only a dozen rows.
  static constexpr bool kRoomy = !Isa::kNarrowSums && Isa::kRegisters == 32 &&
                                 (kTraits.coding == Coding::kLinear || PermutesBytes<Isa>);
  static constexpr bool kPlain = kFormat == WeightFormat::kQ4 || kFormat == WeightFormat::kQ8 ||
                                 (kFormat == WeightFormat::kMxfp4 && !Isa::kNarrowSums);
  static constexpr bool kLight = kPlain || (kTraits.coding == Coding::kLinear && kTraits.bits >= 4);
  static constexpr bool kHeavy = Blocks::kGrid || (kTraits.shift > 0 && !PermutesBytes<Isa>);
  static constexpr bool kWide = kRoomy && !kHeavy && kTraits.shift == 0;
  static constexpr int kMostStreamedInputs = [] {
    if (kPlain) return Isa::kNarrowSums ? 16 / kStored.planes : kAnyInputs;
    if (kHeavy) return kRoomy ? 4 : 1;
    if (kWide) return kTraits.parts == 1 ? kAnyInputs : 16;
    return kRoomy || (kLight && Isa::kRegisters == 16) ? 8 : 4;
  }();
  static constexpr bool kOnlyEvenPasses = !kPlain;
  static constexpr bool kSharesDecoding = Blocks::kGrid && PermutesBytes<Isa>;
  static constexpr int kManyInputVectors = 2;
  static constexpr int kStreamedSums = kHeavy            ? (kRoomy ? 8 : 2)
                                       : kLight || kWide ? Isa::kRegisters / 2 / kStored.planes
                                       : kRoomy          ? 8
                                                         : 4;
  static constexpr int64_t kInputBytes = sizeof(QuantizedBlock);
  static constexpr int kUnpackedVectors = Many::kUnpackedVectors;
  // Sums that carry two numbers to the end of a block would not all stay in registers.
  static constexpr int kUnpackedInputs =
      Isa::kRegisters == 32 && (kStored.float_factors || (kFolds && kStored.bases > 0))
          ? 3
          : Isa::kRegisters / 8;

  static int64_t offset(const Product& product, int column) {
    return Blocks::offset(product, column);
  }

  static int chunk_columns(const Product& /*product*/) { return Many::kChunkColumns; }

  template <typename Tile>
  struct Block : Blocks::template Block<Tile> {
    using Stored = typename Blocks::template Block<Tile>;

    template <int kPart>
    ABYSSAL_INLINE auto factor(int v) const {
      const I factors = Stored::template factor<kPart>(v);
      if constexpr (kStored.float_factors) {
        return this->template part_scale<kPart>(v);
      } else if constexpr (Isa::kNarrowSums) {
        return Isa::repeat_low_halves(factors);
      } else {
        return kTraits.factors.is_signed ? factors & 0xFFFF : factors;
      }
    }
  };

  // Sums of 32 bits can take a flag's shift as one product with the sum of the inputs.
  template <typename Tile>
  struct BlockWithFlags : Block<Tile> {
    static constexpr int kShift = kTraits.shift;

    ABYSSAL_INLINE I codes(int quad, int v, int /*plane*/) const {
      return this->unshifted_codes(quad, v);
    }
  };

  template <int kCount>
  struct Packed {
    using Sums = IntegerSums<Isa, kStored>;
    using Tile = PanelTile<Isa, kCount>;
    using Opened = std::conditional_t<kTraits.shift == 0 || Isa::kNarrowSums, Block<Tile>,
                                      BlockWithFlags<Tile>>;
    static constexpr int kVectors = kCount;

    ABYSSAL_INLINE Opened open(const Product& product, int64_t block) const {
      return {Block<Tile>{{tile, Blocks::place(product, block)}}};
    }

    // A block's lines are spread over its quads, as a burst of them would stall the core.
    ABYSSAL_INLINE void fetch_ahead(const Block<Tile>& block, int quad) const {
      constexpr int kPanels = Tile::kPanels;
      constexpr int kFetches = (Blocks::kFetchedBytes + kCacheLine - 1) / kCacheLine * kPanels;
      const int end = (quad + 1) * kFetches / kQuads;
      ABYSSAL_UNROLL
      for (int i = quad * kFetches / kQuads; i < end; ++i) {
        prefetch(tile.panels[i % kPanels] + lookahead.at(block.place().body) +
                 i / kPanels * kCacheLine);
      }
    }

    Tile tile;
    Lookahead lookahead = {};
  };

  ABYSSAL_INLINE static void unpack_vector(const Block<OneVector<Isa>>& block,
                                           typename Many::UnpackedBlock& out, int v) {
    F* numbers = out.numbers[v];
    if constexpr (!kStored.float_factors) *numbers++ = kFolds ? -block.scale(0) : block.scale(0);
    if constexpr (Many::kParts == 2) {
      *numbers++ = F(block.template factor<0>(0));
      *numbers++ = F(block.template factor<1>(0));
    }
    if constexpr (kStored.bases > 0) *numbers++ = block.template base<0>(0);
    if constexpr (kStored.bases > 1) *numbers++ = block.template base<1>(0);
    ABYSSAL_UNROLL
    for (int i = 0; i < kQuads * Many::kPlanes; ++i) {
      const int quad = i / Many::kPlanes;
      I codes = block.codes(quad, 0, i % Many::kPlanes);
      if constexpr (kFolds) {
        // Every byte ends within 0 to 255, so none borrows from the next.
        using Stored = typename Block<OneVector<Isa>>::Stored;
        const U factors = U(quad < kQuads / 2 ? block.Stored::template factor<0>(0)
                                              : block.Stored::template factor<1>(0));
        codes = I(0x80808080 + (kStored.centre * 0x01010101 - U(codes)) * factors);
      }
      out.planes[quad][v][i % Many::kPlanes] = codes;
    }
  }

  static Unpacked unpack(const PanelTile<Isa, kUnpackedVectors>& tile, const Product& product,
                         int begin, int end) {
    auto* const blocks = reinterpret_cast<typename Many::UnpackedBlock*>(product.scratch);
    for (int v = 0; v < kUnpackedVectors; ++v) {
      const OneVector<Isa> rows(tile, v);
      for (int block = begin / kBlockColumns, at = 0; block * kBlockColumns < end; ++block, ++at)
        unpack_vector({{rows, Blocks::place(product, block)}}, blocks[at], v);
    }
    return {blocks};
  }

  template <int kInputs, typename Weights>
  ABYSSAL_INLINE static void accumulate(const Weights& weights,
                                        const PanelTile<Isa, Weights::kVectors>& tile,
                                        const Product& product, int first_input, int begin,
                                        int end) {
    Weights::Sums::template accumulate<kInputs>(weights, tile, product, first_input, begin, end);
  }
};

}  // namespace abyssal::cpu
