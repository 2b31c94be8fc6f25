// The inner loops of integer products, with the arithmetic of kernels/integer_product.h.
//
// Arm multiplies signed bytes by signed bytes, and takes one operand from a lane of a register. So
// a block of an input stays in two registers, while the weights pass by four rows at a time.
#pragma once

#include <type_traits>
#include <utility>

#include "backend/cpu/arm/neon.h"
#include "backend/cpu/kernels/integer_product.h"

namespace abyssal::cpu {

// One block of four rows. Vector q has columns 4q to 4q + 3 of each row. For `smmla`, vector
// 2e + h instead has columns 8e to 8e + 7 of rows 2h and 2h + 1.
struct FourRows {
  int8x16_t codes[kQuads];
};

// One input at a time, by `sdot` or by widening products. A vector of results is four rows. With
// kOffset, the codes are 8 too high.
template <typename Isa, typename Blocks, bool kOffset>
struct ByInput {
  static constexpr int kInputs = 1;
  static constexpr int kResults = 1;  // Vectors, for four rows.

  ABYSSAL_INLINE static void arrange(FourRows& /*rows*/) {}
  ABYSSAL_INLINE static float32x4_t arrange(float32x4_t scales, int /*result*/) { return scales; }

  ABYSSAL_INLINE ByInput(const QuantizedBlock& x, const QuantizedBlock& /*second*/)
      : halves{read<int8x16_t>(x.codes), read<int8x16_t>(x.codes + 16)},
        start(vdupq_n_s32(kOffset ? x.start : 0)),
        scale(x.scale),
        sum(vdupq_n_f32(x.sum)) {}

  ABYSSAL_INLINE int32x4_t dot(const FourRows& rows, int /*result*/, int part) const {
    if constexpr (Isa::kHasDot) {
      if (Blocks::kParts == 2)
        return Isa::dot_by_lanes(start, rows.codes + 4L * part, halves[part]);
      return Isa::dot_by_lanes(Isa::dot_by_lanes(start, rows.codes, halves[0]), rows.codes + 4,
                               halves[1]);
    }
    // 16 bits hold a part's products, but only two with bytes.
    constexpr int kPartQuads = kQuads / Blocks::kParts;
    constexpr int kRun = Blocks::kBits == 8 ? 2 : kPartQuads;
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
};

// Two inputs at a time, by `smmla`. A vector of results is two rows for each.
template <typename Isa, typename Blocks, bool kOffset>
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
  }

  ABYSSAL_INLINE int32x4_t dot(const FourRows& rows, int result, int part) const {
    constexpr int kEighths = 4 / Blocks::kParts;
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
};

template <typename Isa, WeightFormat kFormat>
struct ArmIntegerFormat {
  using F = typename Isa::F;
  using Blocks = IntegerBlocks<Isa, kFormat>;
  using Place = typename Blocks::Place;

  static constexpr bool kQ4 = kFormat == WeightFormat::kQ4;
  static constexpr int kVectors = kPanelRows / Isa::kLanes;
  static constexpr int kChunkColumns = 1024;
  // As many as leave their sums and one block of each in registers.
  static constexpr int kUnpackedInputs = Isa::kHasMatrices ? 4 : Isa::kHasDot ? 3 : 1;
  static constexpr int kMostStreamedInputs = kUnpackedInputs;
  static constexpr int kStreamedSums = kUnpackedInputs * kVectors;
  static constexpr int kManyInputVectors = kVectors;
  static constexpr int kUnpackedVectors = kVectors;

  using Tile = PanelTile<Isa, kVectors>;
  template <bool kPairs, bool kOffset>
  using WayOf =
      std::conditional_t<kPairs, ByPair<Isa, Blocks, kOffset>, ByInput<Isa, Blocks, kOffset>>;
  using Many = WayOf<Isa::kHasMatrices, false>;

  static int64_t offset(const Product& product, int column) {
    return Blocks::offset(product, column);
  }

  static int chunk_columns(const Product& /*product*/) { return kChunkColumns; }

  template <int kCount>
  struct Packed {
    template <int kInputs>
    using Way = WayOf<Isa::kHasMatrices && kInputs % 2 == 0 && (kInputs > 2), kQ4>;

    ABYSSAL_INLINE Place find(const Product& product, int64_t block) const {
      return Blocks::place(product, block);
    }

    ABYSSAL_INLINE void fetch_ahead(Place place) const {
      ABYSSAL_UNROLL
      for (int at = 0; at < Blocks::kBlockBytes + Blocks::kGroupBytes; at += kCacheLine)
        prefetch(tile.panels[0] + lookahead.at(place.block) + at);
    }

    // The codes of q4 stay 8 too high, for which an input's `start` makes up.
    template <typename By>
    ABYSSAL_INLINE FourRows rows(Place place, int v) const {
      constexpr uint8_t kLowered = kQ4 ? 0 : Blocks::kCentre;
      FourRows rows;
      ABYSSAL_UNROLL
      for (int quad = 0; quad < kQuads; ++quad)
        rows.codes[quad] = int8x16_t(uint8x16_t(Blocks::codes(tile, place, v, quad)) - kLowered);
      By::arrange(rows);
      return rows;
    }

    template <typename By>
    ABYSSAL_INLINE F factor(Place place, int v, int which, int result) const {
      return By::arrange(Blocks::factor(tile, place, v, which), result);
    }

    Tile tile;
    Lookahead lookahead = {};
  };

  struct UnpackedBlock {
    FourRows rows[kVectors];
    F factors[kVectors][Blocks::kFactors][Many::kResults];
  };
  static_assert(sizeof(UnpackedBlock) * kChunkColumns / kBlockColumns <= kUnpackBytes);

  struct Unpacked {
    template <int kInputs>
    using Way = Many;

    ABYSSAL_INLINE const UnpackedBlock* find(const Product& /*product*/, int64_t block) const {
      return blocks + block;
    }
    ABYSSAL_INLINE void fetch_ahead(const UnpackedBlock* /*block*/) const {}
    template <typename By>
    ABYSSAL_INLINE const FourRows& rows(const UnpackedBlock* block, int v) const {
      return block->rows[v];
    }
    template <typename By>
    ABYSSAL_INLINE F factor(const UnpackedBlock* block, int v, int which, int result) const {
      return block->factors[v][which][result];
    }

    const UnpackedBlock* blocks;
  };

  static Unpacked unpack(const Tile& tile, const Product& product, int begin, int end) {
    const Packed<kVectors> packed{tile};
    auto* const blocks = reinterpret_cast<UnpackedBlock*>(product.scratch);
    UnpackedBlock* out = blocks;
    for (int block = begin / kBlockColumns; block * kBlockColumns < end; ++block, ++out) {
      const Place place = packed.find(product, block);
      ABYSSAL_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        const FourRows rows = packed.template rows<Many>(place, v);
        for (int quad = 0; quad < kQuads; ++quad)
          out->rows[v].codes[quad] = rows.codes[quad] - vdupq_n_s8(kQ4 ? 8 : 0);
        for (int which = 0; which < Blocks::kFactors; ++which) {
          for (int result = 0; result < Many::kResults; ++result)
            out->factors[v][which][result] = packed.template factor<Many>(place, v, which, result);
        }
      }
    }
    return {blocks};
  }

  template <typename By, int kGroups, typename Weights>
  ABYSSAL_INLINE static void add_block(const Weights& weights, const auto place,
                                       const By (&x)[kGroups],
                                       F (&totals)[kGroups][kVectors][By::kResults]) {
    weights.fetch_ahead(place);
    ABYSSAL_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const FourRows& rows = weights.template rows<By>(place, v);
      ABYSSAL_UNROLL
      for (int i = 0; i < kGroups * By::kResults; ++i) {
        const By& input = x[i % kGroups];
        const int result = i / kGroups;
        F& total = totals[i % kGroups][v][result];
        ABYSSAL_UNROLL
        for (int part = 0; part < Blocks::kParts; ++part) {
          total =
              Isa::fma(vcvtq_f32_s32(input.dot(rows, result, part)),
                       weights.template factor<By>(place, v, part, result) * input.scale, total);
        }
        if constexpr (Blocks::kHasMinimum)
          total = Isa::fma(weights.template factor<By>(place, v, 1, result), input.sum, total);
      }
    }
  }

  // An input without a partner is paired with itself.
  template <int kInputs, typename Weights>
  static void accumulate(const Weights weights, const Tile tile, const Product& product,
                         int first_input, int begin, int end) {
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
        add_block(weights, weights.find(product, block), inputs, totals);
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
