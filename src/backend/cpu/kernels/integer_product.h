// Products of q4 or q8 weights with int8 inputs. For each block of 32 columns:
//
//   out += float(exact integer dot product) * (weight scale * input scale)
//
// Without a fused dot product instruction, the eight partial products of a lane are summed in 16
// bits and widened once. That has room for 4-bit weights only, so q8 goes through as two planes of
// nibbles.
#pragma once

#include "backend/cpu/kernels/product.h"

namespace abyssal::cpu {

constexpr int kQuads = kBlockColumns / 4;  // A lane multiplies four columns at a time.

template <typename Isa>
void quantize_block(const float* __restrict x, QuantizedBlock& __restrict out) {
  out.scale = largest_magnitude(x, kBlockColumns) / 127;
  const float inverse = inverse_of(out.scale);
  int32_t sum = 0;
  for (int i = 0; i < kBlockColumns; ++i) {
    const auto code = static_cast<int8_t>(__builtin_bit_cast(int32_t, x[i] * inverse + kRounder));
    out.codes[i] = code;
    sum += code;
  }
  // Nibbles are 8 too high. Two 16-bit sums take half of the correction each.
  const uint32_t half = static_cast<uint16_t>(-4 * sum);
  out.start = Isa::kNarrowSums ? static_cast<int32_t>(half | half << 16) : -8 * sum;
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

  static constexpr bool kQ4 = kFormat == WeightFormat::kQ4;
  static constexpr int kBlockBytes = kQ4 ? kQ4BlockBytes : kQ8BlockBytes;
  static constexpr int kPlanes = !kQ4 && Isa::kNarrowSums ? 2 : 1;
  static constexpr int kStartFactor = kQ4 || kPlanes == 2 ? 1 : 16;  // Bytes are 128 too high.
  static constexpr int kChunkColumns = 4096 / Isa::kLanes;
  static constexpr int kSums = Isa::kRegisters / 2;
  static constexpr int kStreamedSums = kSums / kPlanes;
  // Beyond, unpacking once is quicker. A fused dot product leaves room to unpack every time.
  static constexpr int kMostStreamedInputs = Isa::kNarrowSums ? 16 / kPlanes : kAnyInputs;
  static constexpr int kManyInputVectors = 2;
  static constexpr int kUnpackedVectors = 4 / kPlanes;
  static constexpr int kUnpackedInputs = kSums / 4;

  static int64_t offset(const Product& /*product*/, int column) {
    return int64_t{kBlockBytes} * (column / kBlockColumns);
  }

  static int chunk_columns(const Product& /*product*/) { return kChunkColumns; }

  template <int kCount>
  struct Packed {
    static constexpr int kVectors = kCount;

    // A block's lines are spread over its quads, as a burst of them would stall the core.
    ABYSSAL_INLINE void fetch_ahead(int64_t block, int quad) const {
      constexpr int kPanels = PanelTile<Isa, kCount>::kPanels;
      constexpr int kFetches = (kBlockBytes + kCacheLine - 1) / kCacheLine * kPanels;
      ABYSSAL_UNROLL
      for (int i = quad * kFetches / kQuads; i < (quad + 1) * kFetches / kQuads; ++i) {
        prefetch(tile.panels[i % kPanels] + lookahead.at(block * kBlockBytes) +
                 i / kPanels * kCacheLine);
      }
    }

    ABYSSAL_INLINE F scales(int64_t block, int v) const {
      return Isa::widen_f16(tile.weights(v, block * kBlockBytes, 2));
    }

    // Of two planes, the first is the high nibbles.
    ABYSSAL_INLINE I codes(int64_t block, int quad, int v, int plane) const {
      const int64_t run = kQ4 ? quad / 2 : quad;
      const I bytes = read<I>(
          tile.weights(v, block * kBlockBytes + kBlockScaleBytes + run * kPanelRows * 4, 4));
      if (!kQ4 && kPlanes == 1) return bytes;
      const bool high = kQ4 ? quad % 2 == 1 : plane == 0;
      return (high ? bytes >> 4 : bytes) & 0x0F0F0F0F;
    }

    PanelTile<Isa, kCount> tile;
    Lookahead lookahead = {};
  };

  struct UnpackedBlock {
    I codes[kQuads][kUnpackedVectors][kPlanes];
    F scales[kUnpackedVectors];
  };
  static_assert(sizeof(UnpackedBlock) * kChunkColumns / kBlockColumns <= kUnpackBytes);

  struct Unpacked {
    static constexpr int kVectors = kUnpackedVectors;

    ABYSSAL_INLINE void fetch_ahead(int64_t /*block*/, int /*quad*/) const {}
    ABYSSAL_INLINE F scales(int64_t block, int v) const { return blocks[block].scales[v]; }
    ABYSSAL_INLINE I codes(int64_t block, int quad, int v, int plane) const {
      return blocks[block].codes[quad][v][plane];
    }

    const UnpackedBlock* blocks;
  };

  static Unpacked unpack(const PanelTile<Isa, kUnpackedVectors>& tile, const Product& product,
                         int begin, int end) {
    const Packed<kUnpackedVectors> packed{tile};
    auto* const blocks = reinterpret_cast<UnpackedBlock*>(product.scratch);
    UnpackedBlock* out = blocks;
    for (int block = begin / kBlockColumns; block * kBlockColumns < end; ++block, ++out) {
      ABYSSAL_UNROLL
      for (int v = 0; v < kUnpackedVectors; ++v) {
        out->scales[v] = packed.scales(block, v);
        ABYSSAL_UNROLL
        for (int i = 0; i < kQuads * kPlanes; ++i) {
          out->codes[i / kPlanes][v][i % kPlanes] =
              packed.codes(block, i / kPlanes, v, i % kPlanes);
        }
      }
    }
    return {blocks};
  }

  // The integer dot products of one block, for each input, vector of rows and plane.
  template <int kInputs, typename Weights>
  ABYSSAL_INLINE static void sum_block(const Weights& weights, int64_t block,
                                       const QuantizedBlock* const (&x)[kInputs],
                                       I (&sums)[kInputs][Weights::kVectors * kPlanes]) {
    constexpr int kWidth = Weights::kVectors * kPlanes;

    ABYSSAL_UNROLL
    for (int t = 0; t < kInputs; ++t) {
      const I start = splat<I>(x[t][block].start * kStartFactor);
      ABYSSAL_UNROLL
      for (int w = 0; w < kWidth; ++w) sums[t][w] = w % kPlanes == 0 ? start : I{};
    }
    ABYSSAL_UNROLL
    for (int quad = 0; quad < kQuads; ++quad) {
      weights.fetch_ahead(block, quad);
      I codes[kWidth];
      ABYSSAL_UNROLL
      for (int t = 0; t < kInputs; ++t) {
        const I input = splat<I>(read<int32_t>(x[t][block].codes + 4 * quad));
        ABYSSAL_UNROLL
        for (int w = 0; w < kWidth; ++w) {
          if (t == 0) {
            codes[w] = weights.codes(block, quad, w / kPlanes, w % kPlanes);
            Isa::pin(codes[w]);
          }
          sums[t][w] = Isa::dot(sums[t][w], codes[w], input);
          Isa::pin(sums[t][w]);
        }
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
      I sums[kInputs][Weights::kVectors * kPlanes];
      sum_block<kInputs>(weights, block, x, sums);
      ABYSSAL_UNROLL
      for (int v = 0; v < Weights::kVectors; ++v) {
        const F scales = weights.scales(block, v);
        ABYSSAL_UNROLL
        for (int t = 0; t < kInputs; ++t) {
          I sum = Isa::widen_sums(sums[t][v * kPlanes + kPlanes - 1], 1);
          if constexpr (kPlanes == 2) sum += Isa::widen_sums(sums[t][v * kPlanes], 16);
          totals[t][v] =
              Isa::fma(__builtin_convertvector(sum, F), scales * x[t][block].scale, totals[t][v]);
        }
      }
    }
    ABYSSAL_UNROLL
    for (int t = 0; t < kInputs; ++t) {
      ABYSSAL_UNROLL
      for (int v = 0; v < Weights::kVectors; ++v) write(output(t, v), totals[t][v]);
    }
  }
};

}  // namespace abyssal::cpu
