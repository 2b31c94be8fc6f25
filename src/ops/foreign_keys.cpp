#include "ops/foreign_keys.h"

#include <cmath>

namespace abyssal::ops {
namespace {

using Rows = std::array<const std::byte*, kPanelRows>;
using Line = uint8_t __attribute__((vector_size(kPanelRows)));

WeightFormat format_of(DType dtype) {
  if (dtype == DType::kBFloat16) return WeightFormat::kBf16;
  return dtype == DType::kFloat16 ? WeightFormat::kF16 : WeightFormat::kFp8;
}

// out[unit][row] = rows[row][unit].
template <typename Unit>
void transpose(const Rows& rows, int units, std::byte* out) {
  for (int unit = 0; unit < units; ++unit) {
    for (int row = 0; row < kPanelRows; ++row)
      store(out, unit * kPanelRows + row, load<Unit>(rows[row], unit));
  }
}

// The same for bytes, 16 by 16: zipping each row with the one 8 below, four times, transposes.
// Returns each row's largest byte, taken with its top bit set.
Line transpose_bytes(const Rows& rows, int bytes, std::byte* out) {
  Line largest{};
  for (int block = 0; block < bytes / kPanelRows; ++block) {
    std::array<Line, kPanelRows> lines;
    for (int row = 0; row < kPanelRows; ++row) lines[row] = load<Line>(rows[row], block);
    for (int round = 0; round < 4; ++round) {
      const auto before = lines;
      for (size_t i = 0; i < 8; ++i) {
        lines[2 * i] = __builtin_shufflevector(before[i], before[i + 8], 0, 16, 1, 17, 2, 18, 3, 19,
                                               4, 20, 5, 21, 6, 22, 7, 23);
        lines[2 * i + 1] = __builtin_shufflevector(before[i], before[i + 8], 8, 24, 9, 25, 10, 26,
                                                   11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
      }
    }
    store(out, block, lines);
    for (const Line line : lines) largest = (line | 0x80) > largest ? line | 0x80 : largest;
  }
  return largest;
}

}  // namespace

ForeignKeys::ForeignKeys(const KeyGrid& grid, int width)
    : IndexKeys({.kind = RecordSpec::Kind::kIndexKey, .first_width = width},
                {format_of(grid.dtype), 1, kPageTokens, width}),
      grid_(grid) {}

PackedMatrix ForeignKeys::tile(std::span<const PageId> pages, int first, int count,
                               std::byte* scratch) const {
  const auto locate = [&](const TokenGrid& grid, int index) {
    const int position = first + std::min(index, count - 1);  // Spare lanes repeat the last key.
    return grid.data + pages[position / grid_.page_tokens] * grid.page_stride +
           position % grid_.page_tokens * grid.token_stride;
  };
  const MatrixLayout& shape = layout();
  for (int panel = 0; panel < shape.panels(); ++panel) {
    Rows rows;
    for (int row = 0; row < kPanelRows; ++row)
      rows[row] = locate(grid_.keys, panel * kPanelRows + row);
    std::byte* out = scratch + panel * shape.panel_bytes();
    if (shape.format == WeightFormat::kFp8) {
      const Line largest = transpose_bytes(rows, shape.columns, out + kFp8ScaleBytes);
      // Products take the NaN code for 480, so the key's scale stands in for it.
      for (int row = 0; row < kPanelRows; ++row) {
        const auto scale = load<float>(locate(grid_.scales, panel * kPanelRows + row));
        store<float>(out, row, largest[row] == 0xFF ? NAN : scale);
      }
    } else if (shape.format == WeightFormat::kBf16) {
      transpose<uint32_t>(rows, shape.columns / 2, out);
    } else {
      transpose<uint16_t>(rows, shape.columns, out);
    }
  }
  return {shape, scratch};
}

}  // namespace abyssal::ops
