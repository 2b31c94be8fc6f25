#include "formats/repack.h"

#include "formats/panel_writer.h"

namespace abyssal {
namespace {

// To [element][row], for `bytes` of each row.
template <typename T>
void transpose_rows(PlainRows rows, int64_t bytes, std::byte* out, Lookahead& ahead) {
  constexpr int kSize = Transposed<T>::kSize;
  for (int64_t at = 0; at < bytes; at += 16, out += 16L * kPanelRows) {
    ahead.advance<16 * kPanelRows>();
    for (int64_t row = 0; row < kPanelRows; row += kSize) {
      const Transposed<T> square(rows.first + row * rows.stride + at, rows.stride);
#pragma GCC unroll 16
      for (int64_t c = 0; c < kSize; ++c)
        std::memcpy(out + (c * kPanelRows + row) * sizeof(T), &square.lines[c], 16);
    }
  }
}

// scale_of(block, first of four rows) gives their scales as stored.
template <WeightFormat kFormat, typename ScaleOf>
bool repack_nibbles(int blocks, PlainRows codes, const ScaleOf& scale_of, std::byte* panel) {
  bool is_finite = true;
  Lookahead ahead(codes.first, panel, kPanelRows * codes.stride);
  for (int64_t row = 0; row < kPanelRows; row += kLaneRows) {
    PanelWriter<kFormat> out(panel, row);
    for (int64_t b = 0; b < blocks; ++b) {
      ahead.advance<16 * kLaneRows>();
      const Transposed<uint32_t> eights(codes.first + row * codes.stride + 16 * b, codes.stride);
      RowBlock<kFormat> block;
      // A word's first four columns go to its low nibbles.
#pragma GCC unroll 4
      for (int w = 0; w < 4; ++w)
        block.words[w] = swap_bits(swap_bits(eights.lines[w], 0xFF00, 8), 0x00F000F0, 4);
      out.header(scale_of(b, row));
      out.block(block);
    }
    is_finite &= out.is_finite();
  }
  return is_finite;
}

}  // namespace

void repack_floats(const MatrixLayout& layout, PlainRows values, std::byte* panel) {
  const int64_t bytes = int64_t{layout.columns} * traits(layout.format).bits / 8;
  Lookahead ahead(values.first, panel, kPanelRows * values.stride);
  if (layout.format == WeightFormat::kF16)
    return transpose_rows<uint16_t>(values, bytes, panel, ahead);
  transpose_rows<uint32_t>(values, bytes, panel, ahead);  // BF16's columns go in pairs.
}

bool repack_fp8(const MatrixLayout& layout, PlainRows codes, const float* scales,
                std::byte* panel) {
  uint8_t largest = 0;
  Lookahead ahead(codes.first, panel, kPanelRows * codes.stride);
  for (int first = 0; first < layout.columns; first += layout.scale_group, scales += kPanelRows) {
    const int count = std::min(layout.scale_group, layout.columns - first);
    std::memcpy(panel, scales, kFp8ScaleBytes);
    panel += kFp8ScaleBytes;
    transpose_rows<uint8_t>({codes.first + first, codes.stride}, count, panel, ahead);
    for (const std::byte* end = panel + int64_t{count} * kPanelRows; panel < end; ++panel)
      largest = std::max<uint8_t>(largest, std::to_integer<uint8_t>(*panel) & 0x7F);
  }
  return largest < 0x7F;
}

bool repack_int4(const MatrixLayout& layout, PlainRows codes, const float* scales,
                 std::byte* panel) {
  const auto scale_of = [&](int64_t block, int64_t row) {
    uint32_t halves[kLaneRows];
#pragma GCC unroll 1
    for (int r = 0; r < kLaneRows; ++r) halves[r] = to_f16(scales[block * kPanelRows + row + r]);
    return std::bit_cast<RowWords>(halves);
  };
  return repack_nibbles<WeightFormat::kQ4>(layout.scales_per_row(), codes, scale_of, panel);
}

bool repack_fp4(const MatrixLayout& layout, PlainRows codes, PlainRows scales, std::byte* panel) {
  const auto scale_of = [&](int64_t block, int64_t row) {
    const auto of = [&](int r) {
      return load<uint8_t>(scales.first, (row + r) * scales.stride + block);
    };
    return RowWords{of(0), of(1), of(2), of(3)};
  };
  return repack_nibbles<WeightFormat::kMxfp4>(layout.scales_per_row(), codes, scale_of, panel);
}

}  // namespace abyssal
