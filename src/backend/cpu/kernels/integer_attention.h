// Attention with both products in 16-bit integers, which multiply twice as fast as floats and keep
// more bits than a BF16 or 8-bit cache has. Scores are laid out as in attention.h, but a lane holds
// two neighbouring terms of a sum. In the second product the lanes are the values' columns, so that
// any number of queries fills them.
#pragma once

#include "backend/cpu/kernels/integer_tiles.h"

namespace abyssal::cpu {

// Whatever multiplies keys or values is scaled by the sum of its sizes, so that no int32 sum can
// overflow. Rounding adds up to a half to each term.
constexpr int kLargestTotal = 64 * 2895;
static_assert(int64_t{kLargestKey} * (kLargestTotal + kSliceColumns / 2) <= INT32_MAX);

template <typename F>
ABYSSAL_INLINE F unit_for(F total, F largest) {
  return greater(total / kLargestTotal, largest / INT16_MAX);  // Keeps a NaN of the total's.
}

// As exp(), but for x up to 0, and to 18 bits.
template <typename Isa, typename F = typename Isa::F, typename I = typename Isa::I>
ABYSSAL_INLINE F rough_exp(F x) {
  const F log2_e = splat<F>(1.44269504F);
  const F rounder = splat<F>(kRounder + 127);
  const F shifted = Isa::fma(x, log2_e, rounder);
  const F r = Isa::fma(x, log2_e, rounder - shifted);
  constexpr float kMinimax[] = {5.5917860e-2F, 2.4024745e-1F, 6.9312181e-1F, 9.9999926e-1F};
  F sum = splat<F>(9.5701019e-3F);
  ABYSSAL_UNROLL
  for (const float coefficient : kMinimax) sum = Isa::fma(sum, r, splat<F>(coefficient));
  return x < -60.0F ? F{} : sum * F(typename Isa::U(shifted) << 23);
}

template <typename Isa, int kVectors>
class IntegerAttention {
 public:
  // In place, since a slice shrinks.
  static void round_queries(const QueryBlock& block, int width) {
    for (int64_t s = 0; s < width / kSliceColumns; ++s) {
      const Row* rows = reinterpret_cast<const Row*>(block.queries) + s * kSliceColumns;
      QuerySlice slice;
      for (int v = 0; v < kVectors; ++v) {
        F totals[2] = {};
        F largest[2] = {};
        for (int i = 0; i < kSliceColumns; i += 2) {
          for (int odd = 0; odd < 2; ++odd) {
            const F size = F(I(rows[i + odd][v]) & INT32_MAX);
            totals[odd] += size;
            largest[odd] = greater(largest[odd], size);
          }
        }
        slice.scales[v] = unit_for(totals[0] + totals[1], greater(largest[0], largest[1]));
        const F inverse = inverse_of(slice.scales[v]);
        for (int i = 0; i < kSliceColumns; i += 2)
          slice.pairs[i / 2][v] = round_pair<Isa>(rows[i][v], inverse, rows[i + 1][v], inverse);
      }
      __builtin_memcpy(reinterpret_cast<QuerySlice*>(block.queries) + s, &slice, sizeof slice);
    }
  }

  static void attend(const QueryBlock& block, const IntegerTile& tile) {
    Fetcher fetcher(tile);
    Row scores[kTileKeys];
    score(block, tile, fetcher, scores);
    Weights weights;
    for (int v = 0; v < kVectors; ++v) weigh(block, tile, v, scores, weights);

    constexpr int kMany = Isa::kRegisters / 4;
    for (int column = 0; column < tile.value_width; column += 2 * Isa::kLanes) {
      int query = 0;
      for (; block.count - query > kFewQueries; query += kMany)
        add_values<kMany>(block, tile, weights, query, column, fetcher.next());
      if (query < block.count)
        add_values<kFewQueries>(block, tile, weights, query, column, fetcher.next());
    }
  }

  static void score(const QueryBlock& block, const IntegerTile& tile, float* out, int64_t stride) {
    Fetcher fetcher(tile);
    Row scores[kTileKeys];
    score(block, tile, fetcher, scores);
    for (int key = 0; key < tile.count; ++key)
      __builtin_memcpy(out + key * stride, scores[key], sizeof(Row));
  }

 private:
  using F = typename Isa::F;
  using I = typename Isa::I;
  using Row = F[kVectors];
  using Pairs = I[kVectors];

  static constexpr int kRows = Isa::kRegisters / 2 / kVectors;
  static constexpr int kFewQueries = 4;
  static constexpr int kSteps = kSliceColumns / 2;
  static_assert(kSteps == kTileKeys / 2);

  struct QuerySlice {
    Pairs pairs[kSteps];
    Row scales;
  };

  struct Weights {
    Pairs pairs[kSteps];
    Row units;   // What a code stands for.
    Row shrink;  // The factor for earlier sums.
  };

  // Before each inner loop, rounds one of the next tile's records. During it, a later one is
  // fetched a little with every step, since a burst would stall the core.
  class Fetcher {
   public:
    struct Walk {
      ABYSSAL_INLINE void step() {
        prefetch(at);
        at += stride;
      }

      const std::byte* at;
      int64_t stride;
    };

    ABYSSAL_INLINE explicit Fetcher(const IntegerTile& tile)
        : queue_(tile.next), quota_(tile.quota) {}

    ABYSSAL_INLINE Walk next() {
      if (quota_ == 0) return {reinterpret_cast<const std::byte*>(this), 0};
      --quota_;
      const std::byte* upcoming = queue_->records[queue_->done + kRecordsAhead];
      round_next_record<Isa>(*queue_);
      return {upcoming, queue_->layout->bytes / (kSteps - 1)};
    }

   private:
    RecordQueue* queue_;
    int quota_;
  };

  // Scores past the tile's count are made from stale codes, and never read.
  ABYSSAL_INLINE static void score(const QueryBlock& block, const IntegerTile& tile,
                                   Fetcher& fetcher, Row* scores) {
    for (int s = 0; s < tile.key_width / kSliceColumns; ++s) {
      const QuerySlice& queries = reinterpret_cast<const QuerySlice*>(block.queries)[s];
      const TileSlice& keys = tile.keys[s];
      for (int64_t key = 0; key < tile.count; key += kRows) {
        auto walk = fetcher.next();
        I sums[kRows][kVectors];
        ABYSSAL_UNROLL
        for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = I{};
        const int16_t* codes = keys.codes[key];
#pragma GCC unroll 1
        for (const Pairs& pairs : queries.pairs) {
          asm("" : "+r"(codes));  // Or the compiler gives each key a register of its own.
          walk.step();
          ABYSSAL_UNROLL
          for (int m = 0; m < kRows; ++m) {
            const I pair = splat<I>(read<int32_t>(codes + int64_t{m} * kSliceColumns));
            ABYSSAL_UNROLL
            for (int v = 0; v < kVectors; ++v) {
              sums[m][v] = Isa::dot_pairs(sums[m][v], pairs[v], pair);
              Isa::pin(sums[m][v]);
            }
          }
          codes += 2;
        }
        const auto add = [&](bool first) ABYSSAL_INLINE_LAMBDA {
          ABYSSAL_UNROLL
          for (int i = 0; i < kRows * kVectors; ++i) {
            const int m = i / kVectors;
            const int v = i % kVectors;
            const F sum = __builtin_convertvector(sums[m][v], F);
            const F scale = queries.scales[v] * keys.scales[key + m];
            scores[key + m][v] = first ? sum * scale : Isa::fma(sum, scale, scores[key + m][v]);
          }
        };
        s == 0 ? add(true) : add(false);
      }
    }
  }

  // The softmax's step, with the values' scales folded into the weights.
  ABYSSAL_INLINE static void weigh(const QueryBlock& block, const IntegerTile& tile, int v,
                                   Row* scores, Weights& out) {
    const int lane = v * Isa::kLanes;
    const int count = tile.count;
    const F before = read<F>(block.largest + lane);
    const F masked = splat<F>(-__builtin_inff());
    if (block.visible[lane] - tile.first_position < count) {  // The first lane sees least.
      const I visible = read<I>(block.visible + lane) - tile.first_position;
      for (int key = 0; key < count; ++key)
        scores[key][v] = key < visible ? scores[key][v] : masked;
    }
    if (count % 2 == 1) scores[count][v] = masked;
    F halves[2] = {before, before};
    for (int key = 0; key < count; key += 2) {
      halves[0] = greater(halves[0], scores[key][v]);
      halves[1] = greater(halves[1], scores[key + 1][v]);
    }
    const F largest = greater(halves[0], halves[1]);

    F total{};
    F scaled_total{};
    F scaled_largest{};
    const float* value_scales = tile.values->scales;
    for (int key = 0; key < count; ++key) {
      const F weight = rough_exp<Isa>(scores[key][v] - largest);
      // A masked key may be a rejected draft's, whose NaN must not spread.
      const F scaled = scores[key][v] = weight == 0 ? F{} : weight * value_scales[key];
      total += weight;
      scaled_total += scaled;
      scaled_largest = greater(scaled_largest, scaled);
    }
    if (count % 2 == 1) scores[count][v] = F{};

    const F shrink = out.shrink[v] = exp<Isa>(before - largest);
    write(block.largest + lane, largest);
    write(block.total + lane, Isa::fma(read<F>(block.total + lane), shrink, total));
    out.units[v] = unit_for(scaled_total, scaled_largest);
    const F inverse = inverse_of(out.units[v]);
    for (int key = 0; key < count; key += 2)
      out.pairs[key / 2][v] = round_pair<Isa>(scores[key][v], inverse, scores[key + 1][v], inverse);
  }

  // Undoes the order in which zip_halves() leaves columns.
  template <int kHalf, int... kLane>
  ABYSSAL_INLINE static I in_order(I lower, I upper, std::integer_sequence<int, kLane...>) {
    return __builtin_shufflevector(
        lower, upper,
        (kHalf * Isa::kLanes / 2 + kLane / 8 * 4 + kLane % 4 + kLane / 4 % 2 * Isa::kLanes)...);
  }

  // To two vectors of columns of that many queries' sums.
  template <int kQueries>
  ABYSSAL_INLINE static void add_values(const QueryBlock& block, const IntegerTile& tile,
                                        const Weights& weights, int64_t first, uint32_t column,
                                        typename Fetcher::Walk walk) {
    I sums[kQueries][2];
    ABYSSAL_UNROLL
    for (auto& own : sums) own[0] = own[1] = I{};
    const int16_t* codes = tile.values[column / kSliceColumns].codes[0] + column % kSliceColumns;
    const int16_t* const end = codes + int64_t{tile.count} * kSliceColumns;
    const auto* pairs = reinterpret_cast<const std::byte*>(weights.pairs) + 4 * first;
    do {
      walk.step();
      I even = read<I>(codes);
      I odd = read<I>(codes + kSliceColumns);
      Isa::pin(even);
      Isa::pin(odd);
      const I values[] = {Isa::zip_halves(even, odd, false), Isa::zip_halves(even, odd, true)};
      ABYSSAL_UNROLL
      for (int q = 0; q < kQueries; ++q) {
        const I pair = splat<I>(read<int32_t>(pairs + 4L * q));
        ABYSSAL_UNROLL
        for (int v = 0; v < 2; ++v) {
          sums[q][v] = Isa::dot_pairs(sums[q][v], values[v], pair);
          Isa::pin(sums[q][v]);
        }
      }
      pairs += sizeof(Pairs);
      codes += 2L * kSliceColumns;
    } while (codes < end);

    const int64_t width = tile.value_width;
    float* out = block.sums + first * width + column;
    ABYSSAL_UNROLL
    for (int q = 0; q < kQueries; ++q, out += width) {
      constexpr std::make_integer_sequence<int, Isa::kLanes> kLanes;
      const I ordered[] = {in_order<0>(sums[q][0], sums[q][1], kLanes),
                           in_order<1>(sums[q][0], sums[q][1], kLanes)};
      const F unit = splat<F>(reinterpret_cast<const float*>(weights.units)[first + q]);
      const float shrink = reinterpret_cast<const float*>(weights.shrink)[first + q];
      ABYSSAL_UNROLL
      for (int v = 0; v < 2; ++v) {
        float* own = out + v * Isa::kLanes;
        write(own, Isa::fma(__builtin_convertvector(ordered[v], F), unit, read<F>(own) * shrink));
      }
    }
  }
};

template <typename Isa>
void round_queries(const QueryBlock& block, int width) {
  with_constant<2>(block.lanes / Isa::kLanes, [&](auto vectors) {
    IntegerAttention<Isa, vectors.value>::round_queries(block, width);
  });
}

template <typename Isa>
void attend_in_integers(const QueryBlock& block, const IntegerTile& tile) {
  with_constant<2>(block.lanes / Isa::kLanes, [&](auto vectors) {
    IntegerAttention<Isa, vectors.value>::attend(block, tile);
  });
}

template <typename Isa>
void score_in_integers(const QueryBlock& block, const IntegerTile& tile, float* out,
                       int64_t out_stride) {
  IntegerAttention<Isa, 2>::score(block, tile, out, out_stride);
}

}  // namespace abyssal::cpu
