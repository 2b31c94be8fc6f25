// The inner loops of integer products, with the arithmetic of kernels/integer_sums.h.
//
// Arm multiplies signed bytes by signed bytes, and takes one operand from a lane of a register. So
// a block of an input stays in two registers, while the weights pass by four rows at a time.
#pragma once

#include <type_traits>
#include <utility>

#include "backend/cpu/arm/neon.h"
#include "backend/cpu/kernels/product.h"

namespace abyssal::cpu {

// One block of four rows. Vector q has columns 4q to 4q + 3 of each row. For `smmla`, vector
// 2e + h instead has columns 8e to 8e + 7 of rows 2h and 2h + 1.
struct FourRows {
  int8x16_t codes[kQuads];
};

// All that the inner loop knows of a format. Those that agree in it share their code for many
// inputs.
struct ArmArithmetic {
  int parts;
  int bases;
  int run;  // Without a dot product, the quads whose products 16 bits hold.
};

ABYSSAL_INLINE float half_sum_of(const QuantizedBlock& x) {
  return static_cast<float>(x.half_start) * (x.scale * -0.125F);
}

// One input at a time, by `sdot` or by widening products. A vector of results is four rows. With
// kOffset, the codes are 8 too high.
template <typename Isa, ArmArithmetic kArithmetic, bool kOffset>
struct ByInput {
  static constexpr int kInputs = 1;
  static constexpr int kResults = 1;  // Vectors, for four rows.

  ABYSSAL_INLINE static void arrange(FourRows& /*rows*/) {}
  ABYSSAL_INLINE static float32x4_t arrange(float32x4_t scales, int /*result*/) { return scales; }

  ABYSSAL_INLINE ByInput(const QuantizedBlock& x, const QuantizedBlock& /*second*/)
      : halves{read<int8x16_t>(x.codes), read<int8x16_t>(x.codes + 16)},
        start(vdupq_n_s32(kOffset ? x.start : 0)),
        scale(x.scale),
        sum(vdupq_n_f32(x.sum)),
        half_sum(vdupq_n_f32(half_sum_of(x))) {}

  ABYSSAL_INLINE int32x4_t dot(const FourRows& rows, int /*result*/, int part) const {
    if constexpr (Isa::kHasDot) {
      if (kArithmetic.parts == 2)
        return Isa::dot_by_lanes(start, rows.codes + 4L * part, halves[part]);
      return Isa::dot_by_lanes(Isa::dot_by_lanes(start, rows.codes, halves[0]), rows.codes + 4,
                               halves[1]);
    }
    constexpr int kPartQuads = kQuads / kArithmetic.parts;
    constexpr int kRun = kArithmetic.run;
    int32x4_t wide[2];
    int16x8_t narrow[2];
    ABYSSAL_UNROLL
    for (int quad = part * kPartQuads; quad < (part + 1) * kPartQuads; ++quad) {
      const auto x = int8x16_t(vdupq_n_s32(int32x4_t(halves[quad / 4])[quad % 4]));
      const int8x16_t codes = rows.codes[quad];
      const bool opens = quad % kRun == 0;
      narrow[0] = opens ? vmull_s8(vget_low_s8(codes), vget_low_s8(x))
                        : vmlal_s8(narrow[0], vget_low_s8(codes), vget_low_s8(x));
      narrow[1] = opens ? vmull_high_s8(codes, x) : vmlal_high_s8(narrow[1], codes, x);
      if (quad % kRun != kRun - 1) continue;
      for (int i = 0; i < 2; ++i)
        wide[i] =
            quad % kPartQuads < kRun ? vpaddlq_s16(narrow[i]) : vpadalq_s16(wide[i], narrow[i]);
    }
    return vpaddq_s32(wide[0], wide[1]) + start;
  }

  ABYSSAL_INLINE static void load(const float* first, const float* /*second*/,
                                  float32x4_t* totals) {
    totals[0] = read<float32x4_t>(first);
  }
  ABYSSAL_INLINE static void store(const float32x4_t* totals, float* first, float* /*second*/) {
    write(first, totals[0]);
  }

  int8x16_t halves[2];
  int32x4_t start;
  float scale;
  float32x4_t sum;
  float32x4_t half_sum;
};

// Two inputs at a time, by `smmla`. A vector of results is two rows for each.
template <typename Isa, ArmArithmetic kArithmetic, bool kOffset>
struct ByPair {
  static constexpr int kInputs = 2;
  static constexpr int kResults = 2;

  // The low or the high halves of two vectors.
  template <typename Vector>
  ABYSSAL_INLINE static Vector zip(Vector a, Vector b, int high) {
    return Vector(high == 1 ? vzip2q_s64(int64x2_t(a), int64x2_t(b))
                            : vzip1q_s64(int64x2_t(a), int64x2_t(b)));
  }

  ABYSSAL_INLINE static void arrange(FourRows& rows) {
    ABYSSAL_UNROLL
    for (int quad = 0; quad < kQuads; quad += 2) {
      const auto first = int32x4_t(rows.codes[quad]);
      const auto second = int32x4_t(rows.codes[quad + 1]);
      rows.codes[quad] = int8x16_t(vzip1q_s32(first, second));
      rows.codes[quad + 1] = int8x16_t(vzip2q_s32(first, second));
    }
  }
  ABYSSAL_INLINE static float32x4_t arrange(float32x4_t scales, int result) {
    return zip(scales, scales, result);
  }

  ABYSSAL_INLINE ByPair(const QuantizedBlock& first, const QuantizedBlock& second) {
    ABYSSAL_UNROLL
    for (int i = 0; i < 4; ++i) {
      eighths[i] = zip(read<int8x16_t>(first.codes + (i & 2) * int64_t{8}),
                       read<int8x16_t>(second.codes + (i & 2) * int64_t{8}), i % 2);
    }
    const int32x4_t both =
        vcombine_s32(read<int32x2_t>(&first.start), read<int32x2_t>(&second.start));
    start = kOffset ? vtrn1q_s32(both, both) : int32x4_t{};
    scale = float32x4_t(vtrn2q_s32(both, both));
    sum = vcombine_f32(vdup_n_f32(first.sum), vdup_n_f32(second.sum));
    half_sum = vcombine_f32(vdup_n_f32(half_sum_of(first)), vdup_n_f32(half_sum_of(second)));
  }

  ABYSSAL_INLINE int32x4_t dot(const FourRows& rows, int result, int part) const {
    constexpr int kEighths = 4 / kArithmetic.parts;
    int32x4_t total = start;
    ABYSSAL_UNROLL
    for (int i = part * kEighths; i < (part + 1) * kEighths; ++i)
      total = Isa::multiply_matrices(total, eighths[i], rows.codes[2 * i + result]);
    return total;
  }

  ABYSSAL_INLINE static void load(const float* first, const float* second, float32x4_t* totals) {
    for (int i = 0; i < 2; ++i)
      totals[i] = zip(read<float32x4_t>(first), read<float32x4_t>(second), i);
  }
  ABYSSAL_INLINE static void store(const float32x4_t* totals, float* first, float* second) {
    write(first, zip(totals[0], totals[1], 0));
    write(second, zip(totals[0], totals[1], 1));
  }

  int8x16_t eighths[4];
  int32x4_t start;
  float32x4_t scale;
  float32x4_t sum;
  float32x4_t half_sum;
};

template <typename Isa, ArmArithmetic kArithmetic>
struct ArmIntegerSums {
  using F = typename Isa::F;

  static constexpr int kVectors = kPanelRows / Isa::kLanes;
  static constexpr int kChunkColumns = kArithmetic.parts == 1 ? 1024 : 512;
  // A block's floats are its scale, two factors if it has parts, and its bases.
  static constexpr int kFirstBase = kArithmetic.parts == 2 ? 3 : 1;
  static constexpr int kNumbers = kFirstBase + kArithmetic.bases;

  using Tile = PanelTile<Isa, kVectors>;
  template <bool kPairs, bool kOffset>
  using WayOf = std::conditional_t<kPairs, ByPair<Isa, kArithmetic, kOffset>,
                                   ByInput<Isa, kArithmetic, kOffset>>;
  using Many = WayOf<Isa::kHasMatrices, false>;

  struct UnpackedBlock {
    template <typename By>
    ABYSSAL_INLINE const FourRows& rows(int v) const {
      return codes[v];
    }
    template <typename By>
    ABYSSAL_INLINE F number(int v, int which, int result) const {
      return numbers[v][which][result];
    }

    FourRows codes[kVectors];
    F numbers[kVectors][kNumbers][Many::kResults];
  };
  static_assert(sizeof(UnpackedBlock) * kChunkColumns / kBlockColumns <= kUnpackBytes);

  struct Unpacked {
    using Sums = ArmIntegerSums;
    template <int kInputs>
    using Way = Many;

    ABYSSAL_INLINE const UnpackedBlock& open(const Product& /*product*/, int64_t block) const {
      return blocks[block];
    }
    ABYSSAL_INLINE void fetch_ahead(const UnpackedBlock& /*block*/) const {}

    const UnpackedBlock* blocks;
  };

  template <typename By, int kGroups, typename Weights>
  ABYSSAL_INLINE static void add_block(const Weights& weights, const auto& block,
                                       const By (&x)[kGroups],
                                       F (&totals)[kGroups][kVectors][By::kResults]) {
    weights.fetch_ahead(block);
    ABYSSAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const FourRows& rows = block.template rows<By>(v);
      ABYSSAL_UNROLL
      for (int i = 0; i < kGroups * By::kResults; ++i) {
        const By& input = x[i % kGroups];
        const int result = i / kGroups;
        const auto number = [&](int which) ABYSSAL_INLINE_LAMBDA {
          return block.template number<By>(v, which, result);
        };
        F sum = vcvtq_f32_s32(input.dot(rows, result, 0));
        if constexpr (kArithmetic.parts == 2)
          sum = Isa::fma(vcvtq_f32_s32(input.dot(rows, result, 1)), number(2), sum * number(1));
        F& total = totals[i % kGroups][v][result];
        total = Isa::fma(sum, number(0) * input.scale, total);
        if constexpr (kArithmetic.bases == 1)
          total = Isa::fma(number(kFirstBase), input.sum, total);
        if constexpr (kArithmetic.bases == 2) {
          total = Isa::fma(number(kFirstBase), input.half_sum, total);
          total = Isa::fma(number(kFirstBase + 1), input.sum - input.half_sum, total);
        }
      }
    }
  }

  // An input without a partner is paired with itself.
  template <int kInputs, typename Weights>
  [[gnu::noinline]] static void accumulate(const Weights weights, const Tile tile,
                                           const Product& product, int first_input, int begin,
                                           int end) {
    using By = typename Weights::template Way<kInputs>;
    constexpr int kGroups = (kInputs + By::kInputs - 1) / By::kInputs;
    const auto member = [](int group, int second) {
      return lesser(group * By::kInputs + second, kInputs - 1);
    };
    const auto output = [&](int group, int second, int v) {
      return tile.output(v) + (first_input + member(group, second)) * product.out_stride;
    };
    const QuantizedBlock* x[kInputs];
    ABYSSAL_UNROLL
    for (int t = 0; t < kInputs; ++t) {
      x[t] = static_cast<const QuantizedBlock*>(product.inputs[first_input + t]) +
             begin / kBlockColumns;
    }
    F totals[kGroups][kVectors][By::kResults];
    ABYSSAL_UNROLL
    for (int i = 0; i < kGroups * kVectors; ++i) {
      const int group = i / kVectors;
      F* own = totals[group][i % kVectors];
      for (int result = 0; result < By::kResults; ++result) own[result] = F{};
      if (begin > 0) By::load(output(group, 0, i % kVectors), output(group, 1, i % kVectors), own);
    }
    for (int64_t block = 0; block * kBlockColumns < end - begin; ++block) {
      [&]<int... kGroup>(std::integer_sequence<int, kGroup...>) ABYSSAL_INLINE_LAMBDA {
        const By inputs[] = {By(x[member(kGroup, 0)][block], x[member(kGroup, 1)][block])...};
        add_block(weights, weights.open(product, block), inputs, totals);
      }
      (std::make_integer_sequence<int, kGroups>());
    }
    ABYSSAL_UNROLL
    for (int i = 0; i < kGroups * kVectors; ++i) {
      const int group = i / kVectors;
      By::store(totals[group][i % kVectors], output(group, 0, i % kVectors),
                output(group, 1, i % kVectors));
    }
  }
};

}  // namespace abyssal::cpu
