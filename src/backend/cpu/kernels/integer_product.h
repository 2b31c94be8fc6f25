// Products of integer weights with int8 inputs. For each block of 32 columns, or each half of one:
//
//   out += float(exact integer dot product) * (weight scale * input scale)
//
// and where blocks have a minimum, out -= that minimum * the sum of the inputs.
//
// Without a fused dot product instruction, the eight partial products of a lane are summed in 16
// bits and widened once. That has no room for bytes, so q8 goes through as two planes of nibbles.
#pragma once

#include "backend/cpu/kernels/integer_blocks.h"

namespace abyssal::cpu {

// Of 16 codes, the sums that a lane keeps apart if they are narrow: the first two of every four,
// and the last two.
struct PairSums {
  int first;
  int second;
};

ABYSSAL_INLINE PairSums pair_sums(const int8_t* codes) {
  constexpr uint64_t kAlternate = 0x00FF00FF00FF00FF;
  uint64_t sums = 0;  // Four, of 16 bits.
  for (int at = 0; at < 16; at += 8) {
    const uint64_t raised = read<uint64_t>(codes + at) ^ 0x8080808080808080;
    sums += (raised & kAlternate) + (raised >> 8 & kAlternate);
  }
  sums += sums >> 32;
  return {static_cast<uint16_t>(sums) - 8 * 128, static_cast<uint16_t>(sums >> 16) - 8 * 128};
}

// For codes that are 8 too high. Narrow sums may wrap around on their way from here.
template <typename Isa>
int32_t start_for(PairSums sums) {
  if (!Isa::kNarrowSums) return -8 * (sums.first + sums.second);
  return static_cast<int32_t>(static_cast<uint16_t>(-8 * sums.first) |
                              static_cast<uint32_t>(-8 * sums.second) << 16);
}

template <typename Isa>
void quantize_block(const float* __restrict x, QuantizedBlock& __restrict out) {
  out.scale = largest_magnitude(x, kBlockColumns) / 127;
  const float inverse = inverse_of(out.scale);
  for (int i = 0; i < kBlockColumns; ++i)
    out.codes[i] = static_cast<int8_t>(__builtin_bit_cast(int32_t, x[i] * inverse + kRounder));
  const PairSums half = pair_sums(out.codes);
  const PairSums rest = pair_sums(out.codes + 16);
  const PairSums all = {half.first + rest.first, half.second + rest.second};
  out.half_start = start_for<Isa>(half);
  out.start = start_for<Isa>(all);
  out.sum = static_cast<float>(all.first + all.second) * out.scale;
}

template <typename Isa>
void quantize(const float* x, int count, QuantizedBlock* out) {
  for (; count >= kBlockColumns; count -= kBlockColumns, x += kBlockColumns) {
    quantize_block<Isa>(x, *out++);
  }
  if (count > 0) {
    float padded[kBlockColumns] = {};
    __builtin_memcpy(padded, x, count * sizeof(float));
    quantize_block<Isa>(padded, *out);
  }
}

template <typename Isa, WeightFormat kFormat>
struct IntegerFormat {
  using F = typename Isa::F;
  using I = typename Isa::I;
  using Blocks = IntegerBlocks<Isa, kFormat>;
  using Place = typename Blocks::Place;

  static constexpr int kPlanes = Blocks::kBits == 8 && Isa::kNarrowSums ? 2 : 1;
  static constexpr int kStartFactor = kPlanes == 2 ? 1 : Blocks::kCentre / 8;
  static constexpr int kPartQuads = kQuads / Blocks::kParts;
  static constexpr int kChunkColumns = 4096 / Isa::kLanes;
  static constexpr int kSums = Isa::kRegisters / 2;
  static constexpr int kStreamedSums = kSums / kPlanes;
  // Beyond, unpacking once is quicker. A fused dot product leaves room to unpack q4 and q8 every
  // time.
  static constexpr int kMostStreamedInputs = kFormat > WeightFormat::kQ8 ? 4
                                             : Isa::kNarrowSums          ? 16 / kPlanes
                                                                         : kAnyInputs;
  static constexpr int kManyInputVectors = 2;
  static constexpr int kUnpackedVectors = 4 / kPlanes;
  static constexpr int kUnpackedInputs = kSums / 4;

  static int64_t offset(const Product& product, int column) {
    return Blocks::offset(product, column);
  }

  static int chunk_columns(const Product& /*product*/) { return kChunkColumns; }

  template <int kCount>
  struct Packed {
    static constexpr int kVectors = kCount;

    ABYSSAL_INLINE Place find(const Product& product, int64_t block) const {
      return Blocks::place(product, block);
    }

    // A block's lines are spread over its quads, as a burst of them would stall the core.
    ABYSSAL_INLINE void fetch_ahead(Place place, int quad) const {
      constexpr int kPanels = PanelTile<Isa, kCount>::kPanels;
      constexpr int kFetches =
          (Blocks::kBlockBytes + Blocks::kGroupBytes + kCacheLine - 1) / kCacheLine * kPanels;
      ABYSSAL_UNROLL
      for (int i = quad * kFetches / kQuads; i < (quad + 1) * kFetches / kQuads; ++i)
        prefetch(tile.panels[i % kPanels] + lookahead.at(place.block) + i / kPanels * kCacheLine);
    }

    ABYSSAL_INLINE F factor(Place place, int v, int which) const {
      return Blocks::factor(tile, place, v, which);
    }

    // Of two planes, the first is the high nibbles.
    ABYSSAL_INLINE I codes(Place place, int quad, int v, int plane) const {
      const I codes = Blocks::codes(tile, place, v, quad);
      return kPlanes == 1 ? codes : Isa::nibbles(codes, plane == 0);
    }

    PanelTile<Isa, kCount> tile;
    Lookahead lookahead = {};
  };

  struct UnpackedBlock {
    I codes[kQuads][kUnpackedVectors][kPlanes];
    F factors[kUnpackedVectors][Blocks::kFactors];
  };
  static_assert(sizeof(UnpackedBlock) * kChunkColumns / kBlockColumns <= kUnpackBytes);

  struct Unpacked {
    static constexpr int kVectors = kUnpackedVectors;

    ABYSSAL_INLINE const UnpackedBlock* find(const Product& /*product*/, int64_t block) const {
      return blocks + block;
    }
    ABYSSAL_INLINE void fetch_ahead(const UnpackedBlock* /*block*/, int /*quad*/) const {}
    ABYSSAL_INLINE F factor(const UnpackedBlock* block, int v, int which) const {
      return block->factors[v][which];
    }
    ABYSSAL_INLINE I codes(const UnpackedBlock* block, int quad, int v, int plane) const {
      return block->codes[quad][v][plane];
    }

    const UnpackedBlock* blocks;
  };

  static Unpacked unpack(const PanelTile<Isa, kUnpackedVectors>& tile, const Product& product,
                         int begin, int end) {
    const Packed<kUnpackedVectors> packed{tile};
    auto* const blocks = reinterpret_cast<UnpackedBlock*>(product.scratch);
    UnpackedBlock* out = blocks;
    for (int block = begin / kBlockColumns; block * kBlockColumns < end; ++block, ++out) {
      const Place place = packed.find(product, block);
      ABYSSAL_UNROLL
      for (int v = 0; v < kUnpackedVectors; ++v) {
        ABYSSAL_UNROLL
        for (int which = 0; which < Blocks::kFactors; ++which)
          out->factors[v][which] = packed.factor(place, v, which);
        ABYSSAL_UNROLL
        for (int i = 0; i < kQuads * kPlanes; ++i)
          out->codes[i / kPlanes][v][i % kPlanes] =
              packed.codes(place, i / kPlanes, v, i % kPlanes);
      }
    }
    return {blocks};
  }

  template <int kPart>
  ABYSSAL_INLINE static I start_of(const QuantizedBlock& x) {
    using Sums = typename Isa::Sums;
    const auto whole = Sums(splat<I>(x.start));
    const auto half = Sums(splat<I>(x.half_start));
    return I((Blocks::kParts == 1 ? whole : kPart == 0 ? half : whole - half) * kStartFactor);
  }

  // Adds one part of a block to the totals of each input and vector of rows.
  template <int kPart, int kInputs, typename Weights>
  ABYSSAL_INLINE static void add_part(const Weights& weights, const auto place, int64_t block,
                                      const QuantizedBlock* const (&x)[kInputs],
                                      F (&totals)[kInputs][Weights::kVectors]) {
    constexpr int kWidth = Weights::kVectors * kPlanes;
    I sums[kInputs][kWidth];

    ABYSSAL_UNROLL
    for (int t = 0; t < kInputs; ++t) {
      const I start = start_of<kPart>(x[t][block]);
      ABYSSAL_UNROLL
      for (int w = 0; w < kWidth; ++w) sums[t][w] = w % kPlanes == 0 ? start : I{};
    }
    ABYSSAL_UNROLL
    for (int quad = kPart * kPartQuads; quad < (kPart + 1) * kPartQuads; ++quad) {
      weights.fetch_ahead(place, quad);
      I codes[kWidth];
      ABYSSAL_UNROLL
      for (int t = 0; t < kInputs; ++t) {
        const I input = splat<I>(read<int32_t>(x[t][block].codes + 4 * quad));
        ABYSSAL_UNROLL
        for (int w = 0; w < kWidth; ++w) {
          if (t == 0) {
            codes[w] = weights.codes(place, quad, w / kPlanes, w % kPlanes);
            Isa::pin(codes[w]);
          }
          sums[t][w] = Isa::dot(sums[t][w], codes[w], input);
          Isa::pin(sums[t][w]);
        }
      }
    }
    ABYSSAL_UNROLL
    for (int v = 0; v < Weights::kVectors; ++v) {
      const F scales = weights.factor(place, v, kPart);
      const F bases = weights.factor(place, v, Blocks::kFactors - 1);
      ABYSSAL_UNROLL
      for (int t = 0; t < kInputs; ++t) {
        I sum = Isa::widen_sums(sums[t][v * kPlanes + kPlanes - 1], 1);
        if constexpr (kPlanes == 2) sum += Isa::widen_sums(sums[t][v * kPlanes], 16);
        F& total = totals[t][v];
        total = Isa::fma(__builtin_convertvector(sum, F), scales * x[t][block].scale, total);
        if constexpr (Blocks::kHasMinimum)
          total = Isa::fma(bases, splat<F>(x[t][block].sum), total);
      }
    }
  }

  template <int kInputs, typename Weights>
  static void accumulate(const Weights weights, const PanelTile<Isa, Weights::kVectors> tile,
                         const Product& product, int first_input, int begin, int end) {
    const auto output = [&](int t, int v) {
      return tile.output(v) + (first_input + t) * product.out_stride;
    };
    const QuantizedBlock* x[kInputs];
    F totals[kInputs][Weights::kVectors];
    ABYSSAL_UNROLL
    for (int t = 0; t < kInputs; ++t) {
      x[t] = static_cast<const QuantizedBlock*>(product.inputs[first_input + t]) +
             begin / kBlockColumns;
      ABYSSAL_UNROLL
      for (int v = 0; v < Weights::kVectors; ++v)
        totals[t][v] = begin == 0 ? F{} : read<F>(output(t, v));
    }
    for (int64_t block = 0; block * kBlockColumns < end - begin; ++block) {
      const auto place = weights.find(product, block);
      add_part<0>(weights, place, block, x, totals);
      if constexpr (Blocks::kParts == 2) add_part<1>(weights, place, block, x, totals);
    }
    ABYSSAL_UNROLL
    for (int t = 0; t < kInputs; ++t) {
      ABYSSAL_UNROLL
      for (int v = 0; v < Weights::kVectors; ++v) write(output(t, v), totals[t][v]);
    }
  }
};

}  // namespace abyssal::cpu
