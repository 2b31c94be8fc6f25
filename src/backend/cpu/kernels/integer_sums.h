// The inner loop of integer products on x86. For each block of 32 columns:
//
//   out += float(the parts' exact dot products, times their factors) * (scale * input scale)
//
// and where parts have a base, out += that base * the sum of their inputs.
//
// Without a fused dot product instruction, a lane sums its products in 16 bits for as long as they
// fit. That has no room for whole bytes, which go through as two planes of nibbles.
#pragma once

#include <type_traits>

#include "backend/cpu/kernels/product.h"

namespace abyssal::cpu {

// All that this loop knows of a format. Formats that agree in it share their code for many inputs.
struct Arithmetic {
  int centre;  // How much too high the codes are.
  int planes;
  int run;  // The quads that are summed before widening.
  int parts;
  int bases;
  bool float_factors;  // They then include the scale. The others multiply sums of 16 bits.
};

template <typename Isa, Arithmetic kArithmetic>
struct IntegerSums {
  using F = typename Isa::F;
  using I = typename Isa::I;
  // A narrow lane's factor is in both of its halves.
  using Factor = std::conditional_t<kArithmetic.float_factors, F, I>;

  static constexpr int kPlanes = kArithmetic.planes;
  static constexpr int kParts = kArithmetic.parts;
  static constexpr int kRun = kArithmetic.run;
  static constexpr int kBases = kArithmetic.bases;
  static constexpr int kChunkColumns = 4096 / Isa::kLanes;
  static constexpr int kUnpackedVectors = 4 / kPlanes;

  struct UnpackedBlock {
    ABYSSAL_INLINE I codes(int quad, int v, int plane) const { return planes[quad][v][plane]; }
    ABYSSAL_INLINE F scale(int v) const { return numbers[v][0]; }
    template <int kPart>
    ABYSSAL_INLINE Factor factor(int v) const {
      return Factor(numbers[v][kFirstFactor + kPart]);
    }
    template <int kPart>
    ABYSSAL_INLINE F base(int v) const {
      return numbers[v][kFirstBase + kPart];
    }

    static constexpr int kFirstFactor = kArithmetic.float_factors ? 0 : 1;
    static constexpr int kFirstBase = kParts == 2 ? kFirstFactor + 2 : 1;
    I planes[kQuads][kUnpackedVectors][kPlanes];
    F numbers[kUnpackedVectors][kFirstBase + kBases];
  };
  static_assert(sizeof(UnpackedBlock) * kChunkColumns / kBlockColumns <= kUnpackBytes);

  struct Unpacked {
    using Sums = IntegerSums;
    static constexpr int kVectors = kUnpackedVectors;

    ABYSSAL_INLINE const UnpackedBlock& open(const Product& /*product*/, int64_t block) const {
      return blocks[block];
    }
    ABYSSAL_INLINE void fetch_ahead(const UnpackedBlock& /*block*/, int /*quad*/) const {}

    const UnpackedBlock* blocks;
  };

  // Cancels codes that are 8 too high, over the whole block or one half.
  template <int kFirstQuad, int kCount>
  ABYSSAL_INLINE static I start_of(const QuantizedBlock& x) {
    using Sums = typename Isa::Sums;
    const auto whole = Sums(splat<I>(x.start));
    const auto half = Sums(splat<I>(x.half_start));
    return I(kCount == kQuads ? whole : kFirstQuad == 0 ? half : whole - half);
  }

  ABYSSAL_INLINE static I for_centre(I start) {
    constexpr int kCentre = kArithmetic.centre / (kPlanes == 2 ? 16 : 1);
    if constexpr (kCentre == 4) return I(typename Isa::SignedSums(start) >> 1);
    return I(typename Isa::Sums(start) * (kCentre / 8));
  }

  // Narrow sums as one int32, times their part's factor and a power of two.
  template <int kPart>
  ABYSSAL_INLINE static I widened(I sums, const auto& block, int v, int shift) {
    if constexpr (kParts == 1) {
      return Isa::widen_sums(sums, 1 << shift);
    } else {
      return Isa::dot_pairs(I{}, sums,
                            I(typename Isa::Sums(block.template factor<kPart>(v)) << shift));
    }
  }

  // Adds one run of a block to the exact totals of each input and vector of rows.
  template <int kFirstQuad, int kInputs, typename Weights, typename Total>
  ABYSSAL_INLINE static void add_run(const Weights& weights, const auto& block,
                                     const QuantizedBlock* const (&x)[kInputs], int64_t index,
                                     Total (&totals)[kInputs][Weights::kVectors]) {
    constexpr int kWidth = Weights::kVectors * kPlanes;
    constexpr int kPartQuads = kQuads / kParts;
    constexpr int kPart = kFirstQuad / kPartQuads;
    I sums[kInputs][kWidth];

    ABYSSAL_UNROLL
    for (int t = 0; t < kInputs; ++t) {
      const I eighths = kRun == 1 ? I{} : start_of<kFirstQuad, kRun>(x[t][index]);
      ABYSSAL_UNROLL
      for (int w = 0; w < kWidth; ++w) {
        sums[t][w] = w % kPlanes == 0 ? for_centre(eighths) : I{};
        if constexpr (requires { block.kShift; }) {
          sums[t][w] = Isa::dot_pairs(sums[t][w], I(block.template flag<kPart>(w)),
                                      (eighths >> 3) * -block.kShift);
        }
      }
    }
    ABYSSAL_UNROLL
    for (int quad = kFirstQuad; quad < kFirstQuad + kRun; ++quad) {
      weights.fetch_ahead(block, quad);
      I codes[kWidth];
      ABYSSAL_UNROLL
      for (int t = 0; t < kInputs; ++t) {
        const I input = splat<I>(read<int32_t>(x[t][index].codes + 4 * quad));
        ABYSSAL_UNROLL
        for (int w = 0; w < kWidth; ++w) {
          if (t == 0) {
            codes[w] = block.codes(quad, w / kPlanes, w % kPlanes);
            Isa::pin(codes[w]);
          }
          if constexpr (kRun == 1) {
            // A lone quad can't wrap around, so the centre is cancelled in 32 bits, once a part.
            I& total = totals[t][w];
            if (quad == 0) total = I{};
            if (quad % kPartQuads == 0)
              total += widened<kPart>(start_of<kFirstQuad, kPartQuads>(x[t][index]), block, w, 3);
            total += widened<kPart>(Isa::dot(I{}, codes[w], input), block, w, 0);
            Isa::pin(total);
          } else {
            sums[t][w] = Isa::dot(sums[t][w], codes[w], input);
            Isa::pin(sums[t][w]);
          }
        }
      }
    }
    ABYSSAL_UNROLL
    for (int i = 0; kRun > 1 && i < Weights::kVectors * kInputs; ++i) {
      const int v = i / kInputs;
      const I* own = sums[i % kInputs] + v * kPlanes;
      Total& total = totals[i % kInputs][v];
      if constexpr (Isa::kNarrowSums) {
        I sum = widened<kPart>(own[kPlanes - 1], block, v, 0);
        if constexpr (kPlanes == 2) sum += widened<kPart>(own[0], block, v, 4);
        total = kFirstQuad == 0 ? sum : total + sum;
      } else if constexpr (kParts == 1) {
        total = *own;
      } else if constexpr (!kArithmetic.float_factors) {
        const I factor = block.template factor<kPart>(v);
        total = Isa::dot_pairs(kPart == 0 ? I{} : total, *own, factor);
      } else {
        const F sum = __builtin_convertvector(*own, F);
        const F factor = block.template factor<kPart>(v);
        total = kPart == 0 ? sum * factor : Isa::fma(sum, factor, total);
      }
    }
    if constexpr (kFirstQuad + kRun < kQuads)
      add_run<kFirstQuad + kRun>(weights, block, x, index, totals);
  }

  template <int kInputs, typename Weights>
  ABYSSAL_INLINE static void add_block(const Weights& weights, const auto& block,
                                       const QuantizedBlock* const (&x)[kInputs], int64_t index,
                                       F (&totals)[kInputs][Weights::kVectors]) {
    Factor exact[kInputs][Weights::kVectors];
    add_run<0>(weights, block, x, index, exact);
    ABYSSAL_UNROLL
    for (int v = 0; v < Weights::kVectors; ++v) {
      const F scales = block.scale(v);
      ABYSSAL_UNROLL
      for (int t = 0; t < kInputs; ++t) {
        const QuantizedBlock& input = x[t][index];
        F& total = totals[t][v];
        total = Isa::fma(__builtin_convertvector(exact[t][v], F),
                         kArithmetic.float_factors ? splat<F>(input.scale) : scales * input.scale,
                         total);
        if constexpr (kBases == 1) {
          total = Isa::fma(block.template base<0>(v), splat<F>(input.sum), total);
        } else if constexpr (kBases == 2) {
          const F half =
              __builtin_convertvector(Isa::widen_sums(splat<I>(input.half_start), 1), F) *
              (splat<F>(input.scale) * -0.125F);
          total = Isa::fma(block.template base<0>(v), half, total);
          total = Isa::fma(block.template base<1>(v), input.sum - half, total);
        }
      }
    }
  }

  // Not inlined, so that formats can share it.
  template <int kInputs, typename Weights>
  [[gnu::noinline]] static void accumulate(const Weights weights,
                                           const PanelTile<Isa, Weights::kVectors> tile,
                                           const Product& product, int first_input, int begin,
                                           int end) {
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
    for (int64_t index = 0; index * kBlockColumns < end - begin; ++index)
      add_block(weights, weights.open(product, index), x, index, totals);
    ABYSSAL_UNROLL
    for (int t = 0; t < kInputs; ++t) {
      ABYSSAL_UNROLL
      for (int v = 0; v < Weights::kVectors; ++v) write(output(t, v), totals[t][v]);
    }
  }
};

}  // namespace abyssal::cpu
