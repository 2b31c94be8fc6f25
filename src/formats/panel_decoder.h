// Finds and decodes single weights in a panel, on the host and on a GPU. It covers the formats that
// panels.h lays out in full. GGUF's other integer formats are read by the block: see
// block_decoder.h.
#pragma once

#include "formats/packed_matrix.h"

#ifdef __CUDACC__
#define ABYSSAL_HOST_DEVICE __host__ __device__
#else
#define ABYSSAL_HOST_DEVICE
#endif

namespace abyssal {

// Where column `c` of row `r` lies, in elements, when a row keeps `run` columns side by side.
constexpr int64_t interleaved(int c, int r, int run) {
  return (int64_t{c / run} * kPanelRows + r) * run + c % run;
}

// Of one block of fp8, q8 or q4, with its scales.
constexpr int64_t scaled_block_bytes(WeightFormat format, int scale_group) {
  if (format == WeightFormat::kFp8) return kFp8ScaleBytes + kPanelRows * scale_group;
  return format == WeightFormat::kQ4 ? kQ4BlockBytes : kQ8BlockBytes;
}

// In bytes from the start of a panel.
struct WeightPlace {
  int64_t code = 0;
  int64_t scale = 0;
};

constexpr WeightPlace place_in_panel(const MatrixLayout& layout, int r, int column) {
  using enum WeightFormat;
  const WeightFormat format = layout.format;
  if (format == kF32) return {4 * interleaved(column, r, 1)};
  if (format == kF16 || format == kBf16)
    return {2 * interleaved(column, r, format == kF16 ? 1 : 2)};
  if (format == kQ8T) {
    const int64_t start = int64_t{column} * (kQ8tScaleBytes + kPanelRows);
    return {start + kQ8tScaleBytes + r, start};
  }
  const int group = format == kFp8 ? layout.scale_group : kBlockColumns;
  const int64_t block = column / group * scaled_block_bytes(format, group);
  const int c = column % group;
  if (format == kFp8) return {block + kFp8ScaleBytes + interleaved(c, r, 1), block + 4L * r};
  return {block + kBlockScaleBytes + interleaved(format == kQ8 ? c : c / 8 * 4 + c % 4, r, 4),
          block + 2L * r};
}

// Of q8 or q4, from the byte that holds it.
constexpr int level_in(WeightFormat format, std::byte byte, int column) {
  const auto bits = static_cast<int>(byte);
  return format == WeightFormat::kQ8 ? bits - 128 : (bits >> (column & 4) & 15) - 8;
}

// A weight is its code times its scale.
struct DecodedWeight {
  float code = 0;
  float scale = 1;
};

// Of row `r` of a panel.
ABYSSAL_HOST_DEVICE inline DecodedWeight decode_weight(const MatrixLayout& layout,
                                                       const std::byte* panel, int r, int column) {
  using enum WeightFormat;
  const WeightPlace place = place_in_panel(layout, r, column);
  const auto f32 = [&](int64_t at) { return *reinterpret_cast<const float*>(panel + at); };
  const auto u16 = [&](int64_t at) { return *reinterpret_cast<const uint16_t*>(panel + at); };
  const WeightFormat format = layout.format;
  if (format == kF32) return {f32(place.code)};
  if (format == kF16) return {from_f16(u16(place.code))};
  if (format == kBf16) return {from_bf16(u16(place.code))};
  const std::byte byte = panel[place.code];
  if (format == kFp8) return {from_fp8(static_cast<uint8_t>(byte)), f32(place.scale)};
  if (format == kQ8T) return {f32(place.scale) * static_cast<int8_t>(byte) + f32(place.scale + 4)};
  return {static_cast<float>(level_in(format, byte, column)), from_f16(u16(place.scale))};
}

}  // namespace abyssal
