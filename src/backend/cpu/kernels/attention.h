// Flash attention with the queries in the vector lanes. Keys and values are only ever broadcast, so
// they need no transposing, and the softmax runs down the lanes with no sums across them. The same
// kernel serves a prompt, where lanes are tokens, and a decode step, where they are heads.
#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/cpu/kernels/vector.h"

namespace abyssal::cpu {

// The 8-bit part of a record. Whole groups are unrolled, and nothing is decided inside one.
template <typename Isa, int kGroup, bool kFp8>
ABYSSAL_INLINE void widen_scaled(const std::byte* codes, const std::byte* scales, int count,
                                 float* out) {
  using F = typename Isa::F;
  for (int64_t first = 0; first < count; first += kGroup, scales += sizeof(float)) {
    const F scale = splat<F>(read<float>(scales) * (kFp8 ? kFp8Widening : 1));
    const auto widen = [&](int64_t i) {
      write(out + i, scale * (kFp8 ? Isa::widen_fp8(codes + i)
                                   : __builtin_convertvector(Isa::widen_i8(codes + i), F)));
    };
    if (first + kGroup <= count) {
      ABYSSAL_UNROLL
      for (int i = 0; i < kGroup; i += Isa::kLanes) widen(first + i);
    } else {
      for (int64_t i = first; i < count; i += Isa::kLanes) widen(i);
    }
  }
}

// Isa::widen_fp8 takes NaN for 480, and a caller's cache may hold one. It is rare, so one test of
// the whole record is cheaper than care with each vector. That may read past `count`.
template <typename Isa>
ABYSSAL_INLINE void restore_fp8_nans(const std::byte* codes, int count, float* out) {
  using Bytes = typename Isa::UnsignedBytes;
  Bytes largest{};
  for (int i = 0; i < count; i += sizeof(Bytes))
    largest = greater(largest, Bytes(read<Bytes>(codes + i) | 0x80));
  const auto is_nan = largest == 0xFF;
  uint64_t any = 0;
  ABYSSAL_UNROLL
  for (size_t i = 0; i < sizeof(Bytes); i += 8)
    any |= read<uint64_t>(reinterpret_cast<const std::byte*>(&is_nan) + i);
  if (any == 0) return;
  for (int i = 0; i < count; ++i) {
    if ((read<uint8_t>(codes + i) | 0x80) == 0xFF) out[i] = __builtin_nanf("");
  }
}

template <typename Isa>
ABYSSAL_INLINE void widen_bf16(const std::byte* codes, int count, float* out) {
  for (int64_t i = 0; i < count; i += Isa::kLanes)
    write(out + i, Isa::widen_u16(codes + 2 * i) << 16);
}

template <typename Isa>
void widen_record(const RecordLayout& layout, const std::byte* record, float* out) {
  const int coded = layout.coded;
  const std::byte* scales = record + layout.scales_offset;
  if (layout.format == CacheFormat::kF32) {
    __builtin_memcpy(out, record, coded * sizeof(float));
  } else if (layout.format == CacheFormat::kBf16) {
    widen_bf16<Isa>(record, coded, out);
  } else if (layout.format == CacheFormat::kF16) {
    for (int64_t i = 0; i < coded; i += Isa::kLanes) write(out + i, Isa::widen_f16(record + 2 * i));
  } else if (layout.format == CacheFormat::kFp8) {
    widen_scaled<Isa, kMaxScaleGroup, true>(record, scales, coded, out);
    restore_fp8_nans<Isa>(record, coded, out);
  } else {
    widen_scaled<Isa, kBlockColumns, false>(record, scales, coded, out);
  }
  widen_bf16<Isa>(record + layout.tail_offset, layout.tail, out + coded);
}

template <typename Isa, int kVectors>
struct Attention {
  using F = typename Isa::F;
  using I = typename Isa::I;
  using Row = F[kVectors];

  // out[m] = start(m) + sum over k of a[m * m_stride + k * k_stride] * b[k], for kRows values of m.
  // With kAlongRows m_stride is 1, and otherwise k_stride is.
  template <int kRows, bool kAlongRows, typename Start>
  ABYSSAL_INLINE static void multiply_rows(const float* a, int64_t m_stride, int64_t k_stride,
                                           const Row* b, int depth, const Start& start, Row* out) {
    F sums[kRows][kVectors];
    ABYSSAL_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = start(out[i / kVectors], i % kVectors);
    }
    int k = 0;
    if constexpr (Isa::kLanes == 4 && kVectors == 1 && kRows % 4 == 0) {
      // A load for each factor would outnumber the products. NEON takes one from any lane instead,
      // so squares of 4 by 4 are read along whichever axis is contiguous.
      for (; k + 4 <= depth; k += 4, a += 4 * k_stride) {
        ABYSSAL_UNROLL
        for (int i = 0; i < kRows; ++i) {
          F factors = read<F>(kAlongRows ? a + i % 4 * k_stride + (i & ~3) : a + i * m_stride);
          Isa::pin(factors);
          ABYSSAL_UNROLL
          for (int lane = 0; lane < 4; ++lane) {
            F& sum = sums[kAlongRows ? (i & ~3) + lane : i][0];
            sum = Isa::fma(splat<F>(factors[lane]), b[k + (kAlongRows ? i % 4 : lane)][0], sum);
          }
        }
      }
    }
    for (; k < depth; ++k, a += k_stride) {
      ABYSSAL_UNROLL
      for (int m = 0; m < kRows; ++m) {
        const F factor = splat<F>(a[m * m_stride]);
        ABYSSAL_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[m][v] = Isa::fma(factor, b[k][v], sums[m][v]);
      }
    }
    ABYSSAL_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      out[i / kVectors][i % kVectors] = sums[i / kVectors][i % kVectors];
    }
  }

  // The same for any number of rows. Tiles of four finish a multiple of 16, as short tiles are
  // slow.
  template <bool kAlongRows = false, typename Start>
  ABYSSAL_INLINE static void multiply(const float* a, int64_t m_stride, int64_t k_stride, int rows,
                                      const Row* b, int depth, const Start& start, Row* out) {
    constexpr int kRows = Isa::kRegisters / kVectors > 8 ? 8 : 6;
    int m = 0;
    for (; rows - m >= kRows && rows - m != kRows + 2; m += kRows) {
      multiply_rows<kRows, kAlongRows>(a + m * m_stride, m_stride, k_stride, b, depth, start,
                                       out + m);
    }
    for (; rows - m >= 4; m += 4) {
      multiply_rows<4, kAlongRows>(a + m * m_stride, m_stride, k_stride, b, depth, start, out + m);
    }
    for (; m < rows; ++m) {
      multiply_rows<1, kAlongRows>(a + m * m_stride, m_stride, k_stride, b, depth, start, out + m);
    }
  }

  // Turns scores into weights in place, and returns the factor by which earlier sums shrink.
  ABYSSAL_INLINE static F update_softmax(const QueryBlock& block, const TileExtent& tile, int v,
                                         Row* scores) {
    const int lane = v * Isa::kLanes;
    const I visible = read<I>(block.visible + lane) - tile.first_position;
    const F before = read<F>(block.largest + lane);
    F largest = before;
    for (int key = 0; key < tile.count; ++key) {
      scores[key][v] = key < visible ? scores[key][v] : splat<F>(-__builtin_inff());
      largest = greater(largest, scores[key][v]);
    }
    const F shrink = exp<Isa>(before - largest);
    F total = read<F>(block.total + lane) * shrink;
    for (int key = 0; key < tile.count; ++key) {
      scores[key][v] = exp<Isa>(scores[key][v] - largest);
      total += scores[key][v];
    }
    write(block.largest + lane, largest);
    write(block.total + lane, total);
    return shrink;
  }

  static void attend(const QueryBlock& block, const KeyTile& tile) {
    Row scores[kTileKeys];
    multiply(
        tile.keys, tile.stride, 1, tile.count, reinterpret_cast<const Row*>(block.queries),
        tile.key_width, [](const Row&, int) { return F{}; }, scores);
    Row shrink;
    for (int v = 0; v < kVectors; ++v) shrink[v] = update_softmax(block, tile, v, scores);
    multiply<true>(
        tile.values, 1, tile.stride, tile.value_width, scores, tile.count,
        [&](const Row& sums, int v) { return sums[v] * shrink[v]; },
        reinterpret_cast<Row*>(block.sums));
  }
};

template <typename Isa>
void attend(const QueryBlock& block, const KeyTile& tile) {
  with_constant<2>(block.lanes / Isa::kLanes,
                   [&](auto vectors) { Attention<Isa, vectors.value>::attend(block, tile); });
}

}  // namespace abyssal::cpu
