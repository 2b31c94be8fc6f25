#include "formats/packed_matrix.h"

#include "core/vectorize.h"
#include "formats/coded_block.h"
#include "formats/panel_decoder.h"

namespace abyssal {
namespace {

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
    const auto [code, scale] = decode_weight(layout, bytes, row % kPanelRows, c);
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
    const int64_t stride = scaled_block_bytes(format, layout.scale_group);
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
  for (int first = 0; first < columns;
       first += group, panel += scaled_block_bytes(layout.format, group)) {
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
