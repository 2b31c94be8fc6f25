#include "formats/packed_matrix.h"

#include "core/vectorize.h"
#include "formats/coded_block.h"

namespace abyssal {
namespace {

// Where column `c` of row `r` lies, in elements, when a row keeps `run` columns side by side.
constexpr int64_t interleaved(int c, int r, int run) {
  return (int64_t{c / run} * kPanelRows + r) * run + c % run;
}

constexpr int64_t block_bytes(WeightFormat format, int scale_group) {
  if (format == WeightFormat::kFp8) return kFp8ScaleBytes + kPanelRows * scale_group;
  return format == WeightFormat::kQ4 ? kQ4BlockBytes : kQ8BlockBytes;
}

ABYSSAL_INLINE PackedMatrix::Element unpack(const MatrixLayout& layout, const std::byte* panel,
                                            int r, int c) {
  const WeightFormat format = layout.format;
  if (format == WeightFormat::kF32) return {load<float>(panel, interleaved(c, r, 1)), 1};
  if (format == WeightFormat::kF16)
    return {from_f16(load<uint16_t>(panel, interleaved(c, r, 1))), 1};
  if (format == WeightFormat::kBf16)
    return {from_bf16(load<uint16_t>(panel, interleaved(c, r, 2))), 1};
  if (format == WeightFormat::kQ8T) {
    const std::byte* column = panel + int64_t{c} * (kQ8tScaleBytes + kPanelRows);
    const float code = load<int8_t>(column + kQ8tScaleBytes, r);
    return {load<float>(column, 0) * code + load<float>(column, 1), 1};
  }
  const std::byte* block = panel + c / layout.scale_group * block_bytes(format, layout.scale_group);
  return {
      from_fp8(load<uint8_t>(block + kFp8ScaleBytes, interleaved(c % layout.scale_group, r, 1))),
      load<float>(block, r)};
}

// Fills the 32-bit lanes of one integer block, each with kRun columns of a row.
template <int kRun>
ABYSSAL_INLINE void pack_integer_block(const float* codes, const float* scales, std::byte* block) {
  constexpr int kOffset = kRun == 8 ? 8 : 128;
  for (int r = 0; r < kPanelRows; ++r) store(block, r, to_f16(scales[r]));
  for (int run = 0; run < kBlockColumns / kRun; ++run) {
    uint32_t lanes[kPanelRows] = {};
    for (int c = 0; c < kRun; ++c, codes += kPanelRows) {
      for (int r = 0; r < kPanelRows; ++r) {
        lanes[r] |= static_cast<uint32_t>(round_to_int(codes[r]) + kOffset)
                    << (c % 4 * 8 + (c & 4));
      }
    }
    std::memcpy(block + kBlockScaleBytes + run * sizeof lanes, lanes, sizeof lanes);
  }
}

}  // namespace

int64_t MatrixLayout::panel_bytes() const {
  const FormatTraits& own = traits(format);
  if (own.is_integer()) {
    return int64_t{scales_per_row()} * own.block_bytes() +
           ceil_div<int64_t>(columns, span_columns()) * own.header_bytes();
  }
  const int64_t scales = format == WeightFormat::kFp8 ? scales_per_row() : 0;
  return int64_t{kPanelRows} * padded_columns() * own.bits / 8 + scales * kFp8ScaleBytes;
}

PackedMatrix::Element PackedMatrix::element(int head, int row, int column) const {
  return unpack(layout, panel(head, row / kPanelRows), row % kPanelRows, column);
}

void PackedMatrix::unpack_row(int head, int row, float* out) const {
  const std::byte* bytes = panel(head, row / kPanelRows);
  if (is_integer(layout.format)) {
    const BlockLayout blocks(layout);
    for (int first = 0; first < layout.columns; first += kBlockColumns) {
      const Levels block =
          levels_of(layout.format, blocks.read(bytes, row % kPanelRows, first / kBlockColumns));
      for (int c = 0; c < std::min(kBlockColumns, layout.columns - first); ++c)
        out[first + c] = block.value(c);
    }
    return;
  }
  for (int c = 0; c < layout.columns; ++c) {
    const auto [code, scale] = unpack(layout, bytes, row % kPanelRows, c);
    out[c] = code * scale;
  }
}

ABYSSAL_VECTORIZED
void pack_panel(const MatrixLayout& layout, const float* __restrict codes,
                const float* __restrict scales, std::byte* __restrict panel) {
  const WeightFormat format = layout.format;
  const int count = layout.padded_columns() * kPanelRows;
  if (format == WeightFormat::kF32) {
    std::memcpy(panel, codes, count * sizeof(float));
  } else if (format == WeightFormat::kF16) {
    for (int i = 0; i < count; ++i) store(panel, i, to_f16(codes[i]));
  } else if (format == WeightFormat::kBf16) {
    for (int pair = 0; pair < count / 2; pair += kPanelRows, codes += 2L * kPanelRows) {
      for (int r = 0; r < kPanelRows; ++r) {
        store(panel, pair + r, to_bf16(codes[r]) | uint32_t{to_bf16(codes[kPanelRows + r])} << 16);
      }
    }
  } else {
    const int step = layout.columns_per_scale() * kPanelRows;
    const int64_t stride = block_bytes(format, layout.scale_group);
    for (int first = 0; first < count; first += step, scales += kPanelRows, panel += stride) {
      if (format == WeightFormat::kQ4) {
        pack_integer_block<8>(codes + first, scales, panel);
      } else if (format == WeightFormat::kQ8) {
        pack_integer_block<4>(codes + first, scales, panel);
      } else {
        std::memcpy(panel, scales, kFp8ScaleBytes);
        for (int i = 0, end = std::min(step, count - first); i < end; ++i) {
          store(panel + kFp8ScaleBytes, i, to_fp8(codes[first + i]));
        }
      }
    }
  }
}

void pack_row(const MatrixLayout& layout, const float* values, int r, std::byte* panel) {
  const int columns = layout.padded_columns();
  if (layout.format == WeightFormat::kF32) {
    for (int c = 0; c < columns; ++c) store(panel, interleaved(c, r, 1), values[c]);
    return;
  }
  const int group = layout.columns_per_scale();
  for (int first = 0; first < columns; first += group, panel += block_bytes(layout.format, group)) {
    const std::span block(values + first, std::min(group, columns - first));
    if (layout.format == WeightFormat::kFp8) {
      const float scale = max_magnitude(block) / kFp8Max;
      const float inverse = inverse_scale(scale);
      store(panel, r, scale);
      for (int c = 0; const float value : block)
        store(panel + kFp8ScaleBytes, interleaved(c++, r, 1), to_fp8(value * inverse));
    } else {
      const uint16_t scale = to_f16(max_magnitude(block) / 127);
      const float inverse = inverse_scale(from_f16(scale));
      store(panel, r, scale);
      for (int c = 0; const float value : block) {
        store<uint8_t>(panel + kBlockScaleBytes, interleaved(c++, r, 4),
                       std::clamp(round_to_int(value * inverse), -127, 127) + 128);
      }
    }
  }
}

}  // namespace abyssal
