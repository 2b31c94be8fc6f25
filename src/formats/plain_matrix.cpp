#include "formats/plain_matrix.h"

#include "formats/panel_decoder.h"

namespace abyssal {
namespace {

template <typename Code>
void copy_codes(const std::byte* panel, std::span<const int32_t> places, std::byte* out) {
  for (int64_t c = 0; const int32_t place : places) store(out, c++, load<Code>(panel + place));
}

void copy_row(WeightFormat format, const std::byte* panel, std::span<const int32_t> places,
              std::byte* out) {
  if (format == WeightFormat::kF32) return copy_codes<uint32_t>(panel, places, out);
  if (format == WeightFormat::kFp8) return copy_codes<uint8_t>(panel, places, out);
  if (!is_integer(format)) return copy_codes<uint16_t>(panel, places, out);
  for (int c = 0; c < std::ssize(places); ++c)
    out[c] = static_cast<std::byte>(level_in(format, panel[places[c]], c));
}

}  // namespace

PlainMatrix make_plain(const PackedMatrix& matrix, ThreadPool& pool) {
  const MatrixLayout& layout = matrix.layout;
  const int64_t blocks = has_scales(layout.format) ? layout.scales_per_row() : 0;
  const int64_t row_bytes = blocks > 0 ? blocks * layout.columns_per_scale()
                                       : int64_t{layout.columns} * traits(layout.format).bits / 8;
  const int64_t rows = int64_t{layout.heads} * layout.rows;
  PlainMatrix plain{std::vector<std::byte>(rows * row_bytes), std::vector<float>(rows * blocks)};

  std::array<std::vector<int32_t>, kPanelRows> places;  // The same in every panel.
  for (int r = 0; r < kPanelRows; ++r) {
    for (int c = 0; c < layout.columns; ++c)
      places[r].push_back(static_cast<int32_t>(place_in_panel(layout, r, c).code));
  }
  pool.run(layout.panels(), [&](int task, int) {
    const int head = task / layout.panels_per_head();
    const int index = task % layout.panels_per_head();
    const std::byte* panel = matrix.panel(head, index);
    for (int r = 0; r < std::min(kPanelRows, layout.rows - index * kPanelRows); ++r) {
      const int64_t row = int64_t{head} * layout.rows + int64_t{index} * kPanelRows + r;
      copy_row(layout.format, panel, places[r], &plain.codes[row * row_bytes]);
      for (int block = 0; block < blocks; ++block) {
        plain.scales[row * blocks + block] =
            decode_weight(layout, panel, r, block * layout.columns_per_scale()).scale;
      }
    }
  });
  return plain;
}

}  // namespace abyssal
