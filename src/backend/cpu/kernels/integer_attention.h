// Attention with both products in 16-bit integers, which multiply twice as fast as floats. It is
// laid out as in attention.h, but a lane holds two neighbouring terms of a sum. Queries and keys
// keep six bits more than the q8 cache that this serves. Values keep seven more in their largest
// block, and lose one of those in a block half that size, and so on.
#pragma once

#include "backend/cpu/kernels/integer_tiles.h"

namespace abyssal::cpu {

// The largest codes for which no int32 sum can overflow. Rounding adds up to a half to each weight.
constexpr int kLargestQuery = 8191;
constexpr int kLargestWeight = INT16_MAX;
constexpr int kLargestWeightTotal = 131000;
static_assert(int64_t{kLargestQuery} * kLargestKey * kBlockColumns <= INT32_MAX);
static_assert(int64_t{kLargestValue} * (kLargestWeightTotal + kTileKeys) <= INT32_MAX);

template <typename Isa, int kVectors>
struct IntegerAttention {
  using Floats = Attention<Isa, kVectors>;
  using F = typename Isa::F;
  using I = typename Isa::I;
  using Row = F[kVectors];
  using Pairs = I[kVectors];

  static constexpr int kRows = Isa::kRegisters / 2 / kVectors;

  struct PackedQueries {  // 32 columns.
    Pairs pairs[kBlockColumns / 2];
    Row scales;
  };

  // In place, since a block shrinks. Columns past `width` stay where they are.
  static void pack_queries(const QueryBlock& block, int width) {
    for (int64_t b = 0; b < width / kBlockColumns; ++b) {
      const Row* rows = reinterpret_cast<const Row*>(block.queries) + b * kBlockColumns;
      PackedQueries packed;
      for (int v = 0; v < kVectors; ++v) {
        I largest{};  // Compared as bits, so that a NaN reaches the scale.
        for (int i = 0; i < kBlockColumns; ++i)
          largest = greater(largest, I(rows[i][v]) & INT32_MAX);
        packed.scales[v] = F(largest) / kLargestQuery;
        const F inverse = inverse_of(packed.scales[v]);
        for (int i = 0; i < kBlockColumns; i += 2)
          packed.pairs[i / 2][v] = round_pair<Isa>(rows[i][v], inverse, rows[i + 1][v], inverse);
      }
      __builtin_memcpy(reinterpret_cast<PackedQueries*>(block.queries) + b, &packed, sizeof packed);
    }
  }

  // Calls finish(m, v, the sum over k of the pair at a[m * kRowStride + k * kStep], dotted with
  // b[k][v]), for kRows values of m.
  template <int kRowStride, int kStep, typename Finish>
  ABYSSAL_INLINE static void multiply_rows(const int16_t* a, const Pairs* b, int depth,
                                           const Finish& finish) {
    I sums[kRows][kVectors];
    ABYSSAL_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i / kVectors][i % kVectors] = I{};
    const Pairs* const end = b + depth;
    do {
      asm("" : "+r"(a));  // Or the compiler gives each row a register of its own.
      ABYSSAL_UNROLL
      for (int m = 0; m < kRows; ++m) {
        const I pair = splat<I>(read<int32_t>(a + int64_t{m} * kRowStride));
        ABYSSAL_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          sums[m][v] = Isa::dot_pairs(sums[m][v], (*b)[v], pair);
          Isa::pin(sums[m][v]);
        }
      }
      a += kStep;
    } while (++b != end);
    ABYSSAL_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) {
      finish(i / kVectors, i % kVectors,
             __builtin_convertvector(sums[i / kVectors][i % kVectors], F));
    }
  }

  // Scores past the tile's count are made from stale codes, and never read.
  template <typename Reader>
  ABYSSAL_INLINE static void score(const QueryBlock& block, const TileExtent& tile, Reader& reader,
                                   Row* scores) {
    __builtin_memset(scores, 0, kTileKeys * sizeof(Row));
    const int coded = tile.key_width - reader.float_width();
    for (int b = 0; b < coded / kBlockColumns; ++b) {
      const PackedQueries& queries = reinterpret_cast<const PackedQueries*>(block.queries)[b];
      const KeyBlock& keys = reader.keys(b);
      for (int64_t key = 0; key < tile.count; key += kRows) {
        reader.fetch_ahead();
        multiply_rows<kBlockColumns, 2>(
            keys.codes[key], queries.pairs, kBlockColumns / 2, [&](int m, int v, F sum) {
              F& total = scores[key + m][v];
              total = Isa::fma(sum, queries.scales[v] * keys.scales[key + m], total);
            });
      }
    }
    for (int first = 0; first < reader.float_width(); first += kBlockColumns) {
      Floats::multiply(
          reader.float_keys(first), kBlockColumns, 1, tile.count,
          reinterpret_cast<const Row*>(block.queries) + coded + first, kBlockColumns,
          [](const Row& totals, int v) { return totals[v]; }, scores);
    }
  }

  // Folds the values' scales into the weights and rounds them. Returns what a code stands for.
  template <typename Reader>
  ABYSSAL_INLINE static F round_weights(const Reader& reader, int count, int v, Row* weights,
                                        Pairs* out) {
    F total{};
    F largest{};
    for (int key = 0; key < count; ++key) {
      weights[key][v] *= reader.value_scale(key);
      total += weights[key][v];
      largest = greater(largest, weights[key][v]);
    }
    if (count % 2 == 1) weights[count][v] = F{};
    const F unit = greater(total / kLargestWeightTotal, largest / kLargestWeight);  // Keeps a NaN.
    const F inverse = inverse_of(unit);
    for (int key = 0; key < count; key += 2)
      out[key / 2][v] = round_pair<Isa>(weights[key][v], inverse, weights[key + 1][v], inverse);
    return unit;
  }

  template <typename Tile>
  static void attend(const QueryBlock& block, const Tile& tile) {
    TileReader<Isa, Tile> reader(tile);
    Row scores[kTileKeys];
    score(block, tile, reader, scores);

    Row shrink;
    Row unit;
    Pairs weights[kTileKeys / 2];
    for (int v = 0; v < kVectors; ++v) {
      shrink[v] = Floats::update_softmax(block, tile, v, scores);
      unit[v] = round_weights(reader, tile.count, v, scores, weights);
    }

    Row* sums = reinterpret_cast<Row*>(block.sums);
    for (int b = 0; b < tile.value_width / kBlockColumns; ++b) {
      const ValueBlock& values = reader.values(b);
      for (int column = 0; column < kBlockColumns; column += kRows, sums += kRows) {
        reader.fetch_ahead();
        multiply_rows<2, 2 * kBlockColumns>(
            values.codes[0][column], weights, (tile.count + 1) / 2, [&](int m, int v, F sum) {
              sums[m][v] = Isa::fma(sum, unit[v], sums[m][v] * shrink[v]);
            });
      }
    }
  }
};

template <typename Isa>
void pack_queries(const QueryBlock& block, int width) {
  with_constant<2>(block.lanes / Isa::kLanes, [&](auto vectors) {
    IntegerAttention<Isa, vectors.value>::pack_queries(block, width);
  });
}

template <typename Isa, typename Tile>
void attend_in_integers(const QueryBlock& block, const Tile& tile) {
  with_constant<2>(block.lanes / Isa::kLanes, [&](auto vectors) {
    IntegerAttention<Isa, vectors.value>::attend(block, tile);
  });
}

}  // namespace abyssal::cpu
