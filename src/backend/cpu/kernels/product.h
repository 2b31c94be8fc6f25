// The loop nest of every product. A `Format` supplies the inner loops:
//
//   Packed<kVectors>            reads weights from their panels, kVectors vectors of rows at a time
//   Unpacked                    reads what unpack() wrote, kUnpackedVectors at a time
//   accumulate<kInputs>(...)    adds some columns' products to the outputs; column 0 starts afresh
//   offset(product, column)     where a column starts in its panel
//   kInputBytes                 of 32 columns of an input
//   kOnlyEvenPasses             optional: from 4 inputs up, which halves the code to compile
//   kSharesDecoding             optional: between a tile's vectors, so that more are quicker
//   suits_wide_tiles(product)   optional: whether Packed<kStreamedVectors> can read it
//
// Either reader leads to the same arithmetic in the same order, so an output never depends on how
// many inputs were multiplied together.
#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/cpu/kernels/vector.h"

namespace abyssal::cpu {

constexpr int kAnyInputs = INT32_MAX;
constexpr int kStreamedVectors = 4;

// Bytes, in each of that many streams.
template <int kStreams>
constexpr int kPrefetchAhead = kStreams > 2 ? 2048 : 3072;

// What a pass fetches while it reads some offset of a panel. The first to read a panel that nothing
// has fetched runs a little ahead of itself. The others each fetch a share of the next panel, so
// that memory is never idle.
struct Lookahead {
  static constexpr int kPaceBits = 12;

  ABYSSAL_INLINE static Lookahead of_pass(int pass, int passes, bool first_panel, int64_t ahead,
                                          int64_t panel_bytes) {
    const int early = first_panel || passes == 1 ? 1 : 0;
    if (pass < early) return {ahead};
    const int shares = passes - early;
    return {panel_bytes + panel_bytes * (pass - early) / shares, (1 << kPaceBits) / shares};
  }

  ABYSSAL_INLINE int64_t at(int64_t offset) const { return start + (offset * pace >> kPaceBits); }

  int64_t start = 0;
  int64_t pace = 1 << kPaceBits;
};

// The panels that a tile covers. A narrow instruction set takes a panel in several vectors.
template <typename Isa, int kCount>
struct PanelTile {
  static constexpr int kVectors = kCount;
  static constexpr int kVectorsPerPanel = kPanelRows / Isa::kLanes;
  static constexpr int kPanels = kVectors / kVectorsPerPanel;

  // Panels first, first + step, and so on. Any past the end redo the last one, into the padding.
  ABYSSAL_INLINE PanelTile(const Product& product, int first, int step) {
    for (int p = 0; p < kPanels; ++p) {
      const int64_t index = first + p * step;
      panels[p] =
          product.panels + lesser<int64_t>(index, product.panel_count - 1) * product.panel_bytes;
      outputs[p] = product.out + index * kPanelRows;
    }
  }

  // Vector v's share of an array at `offset` in its panel that has `row_bytes` for each row.
  ABYSSAL_INLINE const std::byte* weights(int v, int64_t offset, int row_bytes) const {
    return panels[v / kVectorsPerPanel] + offset + v % kVectorsPerPanel * Isa::kLanes * row_bytes;
  }

  ABYSSAL_INLINE float* output(int v) const {
    return outputs[v / kVectorsPerPanel] + v % kVectorsPerPanel * Isa::kLanes;
  }

  const std::byte* panels[kPanels];
  float* outputs[kPanels];
};

// One vector of a tile's rows, so that a loop over them needn't be unrolled.
template <typename Isa>
struct OneVector {
  static constexpr int kVectors = 1;
  static constexpr int kVectorsPerPanel = kPanelRows / Isa::kLanes;

  ABYSSAL_INLINE OneVector(const auto& tile, int v)
      : panel(tile.panels[v / kVectorsPerPanel]), first_row(v % kVectorsPerPanel * Isa::kLanes) {}

  ABYSSAL_INLINE const std::byte* weights(int /*v*/, int64_t offset, int row_bytes) const {
    return panel + first_row * row_bytes + offset;
  }

  const std::byte* panel;
  int64_t first_row;
};

// Cuts some inputs into passes of up to kMost, as evenly as the format has them.
template <typename Format, int kMost>
struct Passes {
  ABYSSAL_INLINE static constexpr bool has(int inputs) {
    if constexpr (requires { Format::kOnlyEvenPasses; })
      return !Format::kOnlyEvenPasses || inputs < 4 || inputs % 2 == 0;
    return true;
  }

  ABYSSAL_INLINE static int next(int left) {
    if (left >= 3 * kMost) return kMost;  // Spares a division.
    const int fewest = (left + kMost - 1) / kMost;
    const int even = (left + fewest - 1) / fewest;
    return has(even) ? even : even < left ? even + 1 : (even + 1) / 2;
  }

  ABYSSAL_INLINE static int count(int inputs) {
    int passes = 0;
    for (; inputs > 0; inputs -= next(inputs)) ++passes;
    return passes;
  }
};

// Unpacks the weights straight into registers, in streams that lie far apart and each run on from
// one panel into the next.
template <typename Isa, typename Format, int kVectors>
void multiply_streaming(const Product& product) {
  using Tile = PanelTile<Isa, kVectors>;
  constexpr int kAhead = kPrefetchAhead<Tile::kPanels>;
  const int steps = (product.panel_count + Tile::kPanels - 1) / Tile::kPanels;
  constexpr int kRoom = Format::kStreamedSums / kVectors;
  constexpr int kInputs = kRoom < Format::kMostStreamedInputs ? kRoom : Format::kMostStreamedInputs;
  const int passes = Passes<Format, kInputs>::count(product.input_count);
  for (int step = 0; step < steps; ++step) {
    const Tile tile(product, step, steps);
    for (int at = 0; step == 0 && at < kAhead; at += kCacheLine) {  // What no lookahead covers.
      for (const std::byte* panel : tile.panels) prefetch(panel + at);
    }
    for (int pass = 0, input = 0; pass < passes; ++pass) {
      const typename Format::template Packed<kVectors> weights{
          tile, Lookahead::of_pass(pass, passes, step == 0, kAhead, product.panel_bytes)};
      const int count = Passes<Format, kInputs>::next(product.input_count - input);
      with_constant<kInputs>(count, [&](auto inputs) {
        if constexpr (Passes<Format, kInputs>::has(inputs.value))
          Format::template accumulate<inputs.value>(weights, tile, product, input, 0,
                                                    product.columns);
      });
      input += count;
    }
  }
}

// A pass's inputs lie far apart, in pieces too short for the processor to fetch by itself. After
// the last pass comes the first of the next chunk.
template <typename Format>
ABYSSAL_INLINE void fetch_inputs(const Product& product, int first, int column, int chunk) {
  const int begin = first < product.input_count ? column : column + chunk;
  if (begin > column) first = 0;
  const int64_t end = lesser(begin + chunk, product.columns) / kBlockColumns * Format::kInputBytes;
  for (int i = first; i < lesser(first + Format::kUnpackedInputs, product.input_count); ++i) {
    for (int64_t at = begin / kBlockColumns * Format::kInputBytes; at < end; at += kCacheLine)
      prefetch(static_cast<const std::byte*>(product.inputs[i]) + at);
  }
}

// For many inputs, where unpacking is costly: unpacks a chunk of weights into the first-level cache
// and runs every input past it, while the next chunk is fetched a few lines at a time.
template <typename Isa, typename Format>
void multiply_blocked(const Product& product) {
  using Tile = PanelTile<Isa, Format::kUnpackedVectors>;
  constexpr int kInputs = Format::kUnpackedInputs;
  const int chunk = Format::chunk_columns(product);
  const int64_t chunk_bytes = Format::offset(product, chunk);
  const int64_t lines_per_pass = chunk_bytes * kInputs / product.input_count / kCacheLine + 1;

  for (int column = 0; column < product.columns; column += chunk) {
    const int end = lesser(column + chunk, product.columns);
    for (int panel = 0; panel < product.panel_count; panel += Tile::kPanels) {
      const Tile tile(product, panel, 1);
      const typename Format::Unpacked weights = Format::unpack(tile, product, column, end);

      const bool wraps = panel + Tile::kPanels >= product.panel_count;
      const Tile next(product, wraps ? 0 : panel + Tile::kPanels, 1);
      int64_t fetched = Format::offset(product, wraps ? end : column);
      const int64_t fetch_end = lesser(fetched + chunk_bytes, product.panel_bytes);

      for (int input = 0; input < product.input_count; input += kInputs) {
        for (int i = 0; i < lines_per_pass && fetched < fetch_end; ++i, fetched += kCacheLine) {
          for (const std::byte* upcoming : next.panels)
            __builtin_prefetch(upcoming + fetched, 0, 2);
        }
        if (panel == 0) fetch_inputs<Format>(product, input + kInputs, column, chunk);
        with_constant<kInputs>(lesser(kInputs, product.input_count - input), [&](auto inputs) {
          Format::template accumulate<inputs.value>(weights, tile, product, input, column, end);
        });
      }
    }
  }
}

template <typename Isa, typename Format>
void multiply(const Product& product) {
  if constexpr (constexpr int kFew = Format::kStreamedSums / kStreamedVectors; kFew > 0) {
    const bool too_many_streams =
        product.two_streams && PanelTile<Isa, kStreamedVectors>::kPanels > 2 && !requires {
      requires Format::kSharesDecoding;
    };
    bool suits = product.input_count <= kFew && product.panel_count > 1 && !too_many_streams;
    if constexpr (requires { &Format::suits_wide_tiles; })
      suits &= Format::suits_wide_tiles(product);
    if (suits) return multiply_streaming<Isa, Format, kStreamedVectors>(product);
  }
  if (product.input_count <= Format::kMostStreamedInputs) {
    multiply_streaming<Isa, Format, Format::kManyInputVectors>(product);
  } else if constexpr (Format::kMostStreamedInputs < kAnyInputs) {
    multiply_blocked<Isa, Format>(product);
  }
}

}  // namespace abyssal::cpu
