// Weights in the panel layout of panels.h, and the plain code that writes and reads it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/numbers.h"
#include "formats/traits.h"

namespace abyssal {

constexpr bool is_integer(WeightFormat format) { return traits(format).is_integer(); }

// Nothing is ever rounded to the others, which hold what GGUF files do.
constexpr bool is_rounded_to(WeightFormat format) {
  using enum WeightFormat;
  return format == kQ4 || format == kQ8 || (!is_integer(format) && format != kQ8T);
}

constexpr bool has_block_groups(WeightFormat format) {
  return is_integer(format) && traits(format).span == ScaleSpan::kGroup;
}

constexpr bool has_scales(WeightFormat format) {
  return is_integer(format) || format == WeightFormat::kFp8;
}

// `heads` separate matrices of [rows, columns], each applied as y = W x.
struct MatrixLayout {
  WeightFormat format = WeightFormat::kF32;
  int heads = 1;
  int rows = 0;
  int columns = 0;
  int scale_group =
      kMaxScaleGroup;  // Columns to an FP8 scale or a group of blocks: a power of two.

  bool operator==(const MatrixLayout&) const = default;

  constexpr int padded_columns() const { return round_up(columns, kBlockColumns); }
  constexpr int panels_per_head() const { return ceil_div(rows, kPanelRows); }
  int panels() const { return heads * panels_per_head(); }
  constexpr int columns_per_scale() const {
    return is_integer(format) ? kBlockColumns : scale_group;
  }
  // To a header of an integer format: a power of two.
  constexpr int span_columns() const {
    const ScaleSpan span = traits(format).span;
    return span == ScaleSpan::kGroup ? scale_group
           : span == ScaleSpan::kRow ? 1 << 30
                                     : kBlockColumns;
  }
  int scales_per_row() const { return ceil_div(padded_columns(), columns_per_scale()); }
  int64_t panel_bytes() const;
  int64_t bytes() const { return panels() * panel_bytes(); }
};

// A view of host memory.
struct PackedMatrix {
  MatrixLayout layout;
  const std::byte* data = nullptr;

  const std::byte* panel(int head, int index) const {
    return data + (int64_t{head} * layout.panels_per_head() + index) * layout.panel_bytes();
  }

  // Writes the `layout.columns` values of one row.
  void unpack_row(int head, int row, float* out) const;
};

// `codes` is [padded columns][16 rows] and, for the formats that have them, `scales` is
// [scales per row][16 rows]. A weight is its code times its scale. Both are rounded to the format.
void pack_panel(const MatrixLayout& layout, const float* codes, const float* scales,
                std::byte* panel);

// Rounds the padded columns of one row into lane `r` of an f32, fp8 or q8 panel, scaling each block
// by its largest value.
void pack_row(const MatrixLayout& layout, const float* values, int r, std::byte* panel);

}  // namespace abyssal
