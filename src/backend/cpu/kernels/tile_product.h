// The products of integer_sums.h on a matrix unit, with the very same results. The unit sums one
// block of 32 columns for 16 inputs and 16 rows, and the vector unit scales that. `Isa` adds:
//
//   configure_tiles(shapes), release_tiles()
//   zero_tile<t>(), load_tile<t>(memory, stride), store_tile<t>(memory, stride)
//   dot_tiles<c, a, b>()   c[m][n] += the sum over k of a[m][k] (4 int8s) times b[k][n] (4 uint8s)
#pragma once

#include "backend/cpu/kernels/integer_product.h"

namespace abyssal::cpu {

constexpr int kTileRows = 16;

// As AMX reads it.
struct alignas(kCacheLine) TileShapes {
  uint8_t palette;
  uint8_t zeros[15];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

template <typename Isa, WeightFormat kFormat>
struct TileFormat : IntegerFormat<Isa, kFormat> {
  using Base = IntegerFormat<Isa, kFormat>;
  using F = typename Isa::F;
  using I = typename Isa::I;
  using Unpacked = typename Base::Unpacked;
  using Panels = PanelTile<Isa, Base::kUnpackedVectors>;
  using Inputs = int8_t[kTileRows][kBlockColumns];
  using Sums = I[kTileRows];

  static constexpr int kUnpackedInputs = kTileRows;
  static constexpr int kChunkBlocks = Base::Many::kChunkColumns / kBlockColumns;

  // Two sets of sums, inputs and weights. Tile registers aren't renamed, so blocks take turns.
  static constexpr TileShapes kShapes = {
      .palette = 1,
      .zeros = {},
      .row_bytes = {sizeof(I), kBlockColumns, sizeof(I), sizeof(I), kBlockColumns, sizeof(I)},
      .rows = {kTileRows, kTileRows, kQuads, kTileRows, kTileRows, kQuads}};

  template <int kFirstTile>
  ABYSSAL_INLINE static void sum_block(const Inputs& inputs,
                                       const typename Base::Many::UnpackedBlock& weights, int v,
                                       Sums& sums) {
    Isa::template zero_tile<kFirstTile>();
    Isa::template load_tile<kFirstTile + 1>(inputs, sizeof inputs[0]);
    Isa::template load_tile<kFirstTile + 2>(weights.planes[0][v], sizeof weights.planes[0]);
    Isa::template dot_tiles<kFirstTile, kFirstTile + 1, kFirstTile + 2>();
    Isa::template store_tile<kFirstTile>(sums, sizeof sums[0]);
  }

  template <int kInputs>
  ABYSSAL_INLINE static void accumulate(const Unpacked& weights, const Panels& tile,
                                        const Product& product, int first_input, int begin,
                                        int end) {
    accumulate_rows(weights, tile, product, first_input, kInputs, begin, end);
  }

  // Spare rows of a tile repeat the last input.
  static void accumulate_rows(const Unpacked& weights, const Panels& tile, const Product& product,
                              int first_input, int count, int begin, int end) {
    const int blocks = (end - begin + kBlockColumns - 1) / kBlockColumns;
    alignas(kCacheLine) Inputs inputs[kChunkBlocks];
    float scales[kChunkBlocks][kTileRows];
    int32_t starts[kChunkBlocks][kTileRows];
    for (int t = 0; t < kTileRows; ++t) {
      const auto* x =
          static_cast<const QuantizedBlock*>(product.inputs[first_input + lesser(t, count - 1)]) +
          begin / kBlockColumns;
      for (int b = 0; b < blocks; ++b) {
        __builtin_memcpy(inputs[b][t], x[b].codes, kBlockColumns);
        scales[b][t] = x[b].scale;
        starts[b][t] = x[b].start * (Base::kStored.centre / 8);
      }
    }

    for (int v = 0; v < Base::kUnpackedVectors; ++v) {
      Sums sums[kChunkBlocks];
      for (int b = 0; b < blocks; b += 2) {
        sum_block<0>(inputs[b], weights.blocks[b], v, sums[b]);
        if (b + 1 < blocks) sum_block<3>(inputs[b + 1], weights.blocks[b + 1], v, sums[b + 1]);
      }
      float* const out = tile.output(v) + first_input * product.out_stride;
      F totals[kTileRows];
      ABYSSAL_UNROLL
      for (int t = 0; t < kTileRows; ++t)
        totals[t] = begin > 0 && t < count ? read<F>(out + t * product.out_stride) : F{};
      for (int b = 0; b < blocks; ++b) {
        ABYSSAL_UNROLL
        for (int t = 0; t < kTileRows; ++t) {
          totals[t] = Isa::fma(__builtin_convertvector(sums[b][t] + starts[b][t], F),
                               weights.blocks[b].scale(v) * scales[b][t], totals[t]);
        }
      }
      ABYSSAL_UNROLL
      for (int t = 0; t < kTileRows; ++t) {
        if (t < count) write(out + t * product.out_stride, totals[t]);
      }
    }
  }
};

// Other code on this thread may use the unit too, so it is set up for each call.
template <typename Isa, WeightFormat kFormat>
void multiply_on_tiles(const Product& product) {
  Isa::configure_tiles(TileFormat<Isa, kFormat>::kShapes);
  multiply_blocked<Isa, TileFormat<Isa, kFormat>>(product);
  Isa::release_tiles();
}

}  // namespace abyssal::cpu
