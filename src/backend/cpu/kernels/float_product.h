// Products of FP8, BF16, FP16, FP32 or q8t weights, widened exactly, with float inputs. Columns are
// summed in order in runs of up to 64, and each run's sum is scaled and added to the output.
// An instruction set with a BF16 dot product rounds the inputs to BF16 instead, and takes two
// columns at a time.
#pragma once

#include <type_traits>

#include "backend/cpu/kernels/product.h"

namespace abyssal::cpu {

// What all float formats share: the inner loop, and the form that they unpack to.
template <typename Isa>
struct FloatTiles {
  using F = typename Isa::F;
  using I = typename Isa::I;

  static constexpr bool kPaired = requires { &Isa::dot_bf16; };
  // Where registers are few, a tile of fewer rows leaves room for more inputs.
  static constexpr int kVectors = Isa::kRegisters > 16 ? 4 : 2;
  static constexpr int kRunColumns = 64;
  static constexpr int kStepColumns = 4;  // A cache line of an FP8 panel.
  static constexpr int kStreamedSums = Isa::kRegisters / 2;
  static constexpr int kManyInputVectors = kVectors;

  static constexpr int kUnpackedVectors = kVectors;
  static constexpr int kUnpackedInputs = Isa::kRegisters * 3 / 4 / kVectors;
  using Tile = PanelTile<Isa, kVectors>;

  static int chunk_columns(const Product& product) {
    return lesser(product.scale_group, kRunColumns);
  }

  struct Unpacked {
    F scales[kVectors];
    F values[kRunColumns][kVectors];  // If paired, the first half holds the pairs.
  };
  static_assert(sizeof(Unpacked) <= kUnpackBytes);

  struct UnpackedRun {
    static constexpr int kStep = 2;  // More would spill the sums.

    ABYSSAL_INLINE UnpackedRun run(const Product& /*product*/, int /*column*/) const {
      return *this;
    }
    ABYSSAL_INLINE void fetch_ahead(int64_t /*column*/) const {}
    ABYSSAL_INLINE F scales(int v) const { return data->scales[v]; }
    ABYSSAL_INLINE F values(int64_t even, int odd, int v) const {
      return data->values[even + odd][v];
    }
    ABYSSAL_INLINE I pair(int64_t even, bool /*whole*/, int v) const {
      return I(data->values[even / 2][v]);
    }
    ABYSSAL_INLINE void order_rows(F (&/*sums*/)[kVectors]) const {}

    const Unpacked* data;
  };

  template <int kInputs, int kCount, typename Run>
  ABYSSAL_INLINE static void add_column(const Run& run, int64_t even, int odd,
                                        const float* const (&x)[kInputs],
                                        F (&sums)[kInputs][kCount]) {
    F values[kCount];
    ABYSSAL_UNROLL
    for (int t = 0; t < kInputs; ++t) {
      const F input = splat<F>(x[t][even + odd]);
      ABYSSAL_UNROLL
      for (int v = 0; v < kCount; ++v) {
        if (t == 0) {
          values[v] = run.values(even, odd, v);
          Isa::pin(values[v]);
        }
        sums[t][v] = Isa::fma(values[v], input, sums[t][v]);
        Isa::pin(sums[t][v]);  // Or GCC reorders the columns, and spills the sums.
      }
    }
  }

  // A column is named by its pair, because BF16 keeps two in a lane.
  template <int kInputs, int kCount, typename Run>
  ABYSSAL_INLINE static void add_columns(const Run& run, int count,
                                         const float* const (&x)[kInputs],
                                         F (&sums)[kInputs][kCount]) {
    int64_t column = 0;
    for (; column + Run::kStep <= count; column += Run::kStep) {
      run.fetch_ahead(column);
      ABYSSAL_UNROLL
      for (int i = 0; i < Run::kStep; ++i)
        add_column<kInputs>(run, column + (i & ~1), i % 2, x, sums);
    }
    for (; column < count; ++column) add_column<kInputs>(run, column & ~1, column % 2, x, sums);
  }

  template <int kInputs, int kCount, typename Run>
  ABYSSAL_INLINE static void add_pairs(const Run& run, int count, const float* const (&x)[kInputs],
                                       F (&sums)[kInputs][kCount]) {
    alignas(kCacheLine) int32_t inputs[kInputs][kRunColumns / 2];
    for (int t = 0; t < kInputs; ++t) {
      float padded[kRunColumns];
      const float* values = x[t];
      if (count < kRunColumns) {
        for (int i = 0; i < kRunColumns; ++i) padded[i] = i < count ? values[i] : 0;
        values = padded;
      }
      for (int i = 0; i < kRunColumns; i += 2 * Isa::kLanes)
        write(inputs[t] + i / 2,
              Isa::round_to_bf16(read<F>(values + i), read<F>(values + i + Isa::kLanes)));
    }
    for (int64_t even = 0; even < count; even += 2) {
      if (even % kStepColumns == 0) run.fetch_ahead(even);
      ABYSSAL_UNROLL
      for (int v = 0; v < kCount; ++v) {
        I pair = run.pair(even, even + 1 < count, v);
        Isa::pin(pair);
        ABYSSAL_UNROLL
        for (int t = 0; t < kInputs; ++t)
          sums[t][v] = Isa::dot_bf16(sums[t][v], pair, splat<I>(inputs[t][even / 2]));
      }
    }
  }

  // Not inlined, so that formats can share it.
  template <int kInputs, int kCount, typename Weights>
  [[gnu::noinline]] static void accumulate(const Weights weights, const PanelTile<Isa, kCount> tile,
                                           const Product& product, int first_input, int begin,
                                           int end) {
    const int64_t stride = product.out_stride;
    for (const int step = chunk_columns(product); begin < end; begin += step) {
      const auto run = weights.run(product, begin);
      const int count = lesser(step, end - begin);
      const float* x[kInputs];
      F sums[kInputs][kCount];
      ABYSSAL_UNROLL
      for (int t = 0; t < kInputs; ++t) {
        x[t] = static_cast<const float*>(product.inputs[first_input + t]) + begin;
        ABYSSAL_UNROLL
        for (int v = 0; v < kCount; ++v) sums[t][v] = F{};
      }
      if constexpr (kPaired) {
        add_pairs<kInputs>(run, count, x, sums);
      } else {
        add_columns<kInputs>(run, count, x, sums);
      }
      ABYSSAL_UNROLL
      for (int t = 0; t < kInputs; ++t) run.order_rows(sums[t]);
      ABYSSAL_UNROLL
      for (int v = 0; v < kCount; ++v) {
        const F scales = run.scales(v);
        ABYSSAL_UNROLL
        for (int t = 0; t < kInputs; ++t) {
          float* out = tile.output(v) + (first_input + t) * stride;
          write(out, Isa::fma(sums[t][v], scales, begin == 0 ? F{} : read<F>(out)));
        }
      }
    }
  }
};

template <typename Isa, WeightFormat kFormat>
struct FloatFormat : FloatTiles<Isa> {
  using Base = FloatTiles<Isa>;
  using F = typename Isa::F;
  using I = typename Isa::I;
  using Tile = typename Base::Tile;
  using Unpacked = typename Base::UnpackedRun;

  static constexpr bool kFp8 = kFormat == WeightFormat::kFp8;
  static constexpr bool kQ8T = kFormat == WeightFormat::kQ8T;
  static constexpr int64_t kInputBytes = kBlockColumns * sizeof(float);
  // Beyond, unpacking once is quicker.
  static constexpr int kMostStreamedInputs = kQ8T ? 4 : kFp8 ? 8 : 64;
  static constexpr int kElementBytes = traits(kFormat).bits / 8;
  static constexpr int64_t kColumnBytes = traits(kFormat).bits * kPanelRows / 8;

  static int64_t offset(const Product& product, int column) {
    const int64_t scales_before = kFp8 ? (column >> __builtin_ctz(product.scale_group)) + 1 : 0;
    return column * kColumnBytes + scales_before * kFp8ScaleBytes;
  }

  // FP8 is quicker to widen as a panel's even rows and then its odd rows, in up to four vectors.
  // Only the sums need be put back in order.
  template <int kCount, bool kByParity = false>
  struct PackedRun {
    static constexpr int kStep = Base::kStepColumns;

    ABYSSAL_INLINE void fetch_ahead(int64_t column) const {
      ABYSSAL_UNROLL
      for (const std::byte* panel : tile.panels) {
        ABYSSAL_UNROLL
        for (int at = 0; at < Base::kStepColumns * kColumnBytes; at += kCacheLine)
          prefetch(panel + lookahead.at(values_offset + column * kColumnBytes) + at);
      }
    }

    ABYSSAL_INLINE F scales(int v) const {
      return kFp8 ? read<F>(tile.weights(v, scales_offset, 4)) * kFp8Widening : splat<F>(1.0F);
    }

    // Column even + odd of the run.
    ABYSSAL_INLINE F values(int64_t even, int odd, int v) const {
      if constexpr (kByParity) {
        return Isa::widen_alternate_fp8(
            tile.weights(v, values_offset + (even + odd) * kColumnBytes, 0),
            v % Tile::kVectorsPerPanel);
      } else if constexpr (kFormat == WeightFormat::kBf16) {
        const I pairs = read<I>(tile.weights(v, values_offset + even * kColumnBytes, 4));
        return F(odd == 1 ? pairs & ~0xFFFF : pairs << 16);
      } else if constexpr (kQ8T) {
        const int64_t at = values_offset + (even + odd) * kColumnBytes;
        const std::byte* scales = tile.weights(v, at, 0);
        const I codes = Isa::widen_i8(tile.weights(v, at + kQ8tScaleBytes, 1));
        return Isa::fma(__builtin_convertvector(codes, F), splat<F>(read<float>(scales)),
                        splat<F>(read<float>(scales + sizeof(float))));
      }
      const std::byte* codes =
          tile.weights(v, values_offset + (even + odd) * kColumnBytes, kElementBytes);
      if constexpr (kFp8) return Isa::widen_fp8(codes);
      return kFormat == WeightFormat::kF16 ? Isa::widen_f16(codes) : read<F>(codes);
    }

    // Two columns in BF16, which holds FP8 exactly. Unless `whole`, there is no second.
    ABYSSAL_INLINE I pair(int64_t even, bool whole, int v) const {
      if constexpr (!kFp8) return read<I>(tile.weights(v, values_offset + even * kColumnBytes, 4));
      return (I(values(even, 0, v)) >> 16 & 0xFFFF) | (whole ? I(values(even, 1, v)) : I{});
    }

    ABYSSAL_INLINE void order_rows(F (&sums)[kCount]) const {
      if constexpr (kByParity) {
        ABYSSAL_UNROLL
        for (int v = 0; v < kCount; v += kPanelRows / Isa::kLanes) Isa::interleave(sums + v);
      }
    }

    PanelTile<Isa, kCount> tile;
    Lookahead lookahead;
    int64_t values_offset;
    int64_t scales_offset;
  };

  template <int kCount, bool kByParity>
  struct Direct {
    ABYSSAL_INLINE PackedRun<kCount, kByParity> run(const Product& product, int column) const {
      return {tile, lookahead, offset(product, column),
              offset(product, column & -product.scale_group) - kFp8ScaleBytes};
    }

    PanelTile<Isa, kCount> tile;
    Lookahead lookahead = {};
  };

  // AVX2 widens FP16 faster from memory than from a register. So while one run of FP8 is
  // multiplied, the next is written to the scratch as FP16.
  template <int kCount>
  struct StagedRun : PackedRun<kCount, true> {
    // Laid out [pair of columns][vector][column].
    static constexpr int64_t kHalfBytes = sizeof(F) / 2;
    static constexpr int64_t kBytes = Base::kRunColumns * kCount * kHalfBytes;
    static_assert(2 * kBytes <= kUnpackBytes);

    ABYSSAL_INLINE void stage(int64_t from, int64_t column, std::byte* to) const {
      to += column * kCount * kHalfBytes;
      ABYSSAL_UNROLL
      for (int i = 0; i < Base::kStepColumns; i += 2) {
        ABYSSAL_UNROLL
        for (int v = 0; v < kCount; v += 2) {
          Isa::alternate_fp8_as_f16(this->tile.weights(v, from + (column + i) * kColumnBytes, 0),
                                    to + (i * kCount + 2 * v) * kHalfBytes);
        }
      }
    }

    ABYSSAL_INLINE void fetch_ahead(int64_t column) const {
      PackedRun<kCount, true>::fetch_ahead(column);
      if (column < next_columns) stage(next_offset, column, next);
    }

    ABYSSAL_INLINE F values(int64_t even, int odd, int v) const {
      return Isa::widen_f16(own + even * kCount * kHalfBytes + (2 * v + odd) * kHalfBytes);
    }

    std::byte* own;
    std::byte* next;
    int64_t next_offset;
    int next_columns;
  };

  template <int kCount>
  struct Staged {
    ABYSSAL_INLINE StagedRun<kCount> run(const Product& product, int column) const {
      const int step = Base::chunk_columns(product);
      const int64_t turn = (column & step) != 0 ? StagedRun<kCount>::kBytes : 0;
      const StagedRun<kCount> run{Direct<kCount, true>{tile, lookahead}.run(product, column),
                                  product.scratch + turn,
                                  product.scratch + StagedRun<kCount>::kBytes - turn,
                                  offset(product, column + step), product.columns - column - step};
      for (int i = 0; column == 0 && i < lesser(step, product.columns); i += Base::kStepColumns)
        run.stage(run.values_offset, i, run.own);
      return run;
    }

    PanelTile<Isa, kCount> tile;
    Lookahead lookahead;
  };

  static constexpr bool kStages = kFp8 && requires { &Isa::alternate_fp8_as_f16; };
  template <int kCount>
  using Packed = std::conditional_t<kStages && kCount == kStreamedVectors, Staged<kCount>,
                                    Direct<kCount, kFp8>>;

  static bool suits_wide_tiles(const Product& product) {
    return !kStages || product.scale_group >= Base::kStepColumns;
  }

  static Unpacked unpack(const Tile& tile, const Product& product, int begin, int end) {
    const auto run = Direct<Base::kVectors, false>{tile}.run(product, begin);
    auto* const out = reinterpret_cast<typename Base::Unpacked*>(product.scratch);
    for (int v = 0; v < Base::kVectors; ++v) out->scales[v] = run.scales(v);
    for (int even = 0; even < end - begin; even += 2) {
      ABYSSAL_UNROLL
      for (int v = 0; v < Base::kVectors; ++v) {
        const bool whole = even + 1 < end - begin;
        if constexpr (Base::kPaired) {
          out->values[even / 2][v] = F(run.pair(even, whole, v));
        } else {
          out->values[even][v] = run.values(even, 0, v);
          if (whole) out->values[even + 1][v] = run.values(even, 1, v);
        }
      }
    }
    return {out};
  }
};

// The columns are whole runs.
template <typename Isa, WeightFormat kFormat>
void widen_weights(const Product& product) {
  using Format = FloatFormat<Isa, kFormat>;
  using Tile = PanelTile<Isa, 2>;
  const int step = Format::chunk_columns(product);
  float* out = product.out;
  for (int panel = 0; panel < product.panel_count; panel += Tile::kPanels) {
    const typename Format::template Direct<2, false> weights{Tile(product, panel, 1)};
    for (int first = 0; first < product.columns; first += step) {
      const auto run = weights.run(product, first);
      for (int i = 0; i < step; ++i) {
        for (int v = 0; v < 2; ++v, out += Isa::kLanes)
          write(out, run.values(i & ~1, i % 2, v) * run.scales(v));
      }
    }
  }
}

}  // namespace abyssal::cpu
