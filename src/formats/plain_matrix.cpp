#include "formats/plain_matrix.h"

#include <cmath>

#include "formats/coded_block.h"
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

// Calls copy(panel, the row's lane in it, the row's number among those of all heads).
template <typename Copy>
void copy_each_row(const PackedMatrix& matrix, ThreadPool& pool, const Copy& copy) {
  const MatrixLayout& layout = matrix.layout;
  pool.run(layout.panels(), [&](int task, int) {
    const int head = task / layout.panels_per_head();
    const int index = task % layout.panels_per_head();
    const std::byte* panel = matrix.panel(head, index);
    for (int r = 0; r < std::min(kPanelRows, layout.rows - index * kPanelRows); ++r)
      copy(panel, r, int64_t{head} * layout.rows + int64_t{index} * kPanelRows + r);
  });
}

PlainMatrix make_plain_mxfp4(const PackedMatrix& matrix, ThreadPool& pool) {
  constexpr int kWords = kQuads / 2;
  const BlockLayout reader(matrix.layout);
  const int blocks = matrix.layout.scales_per_row();
  const int64_t all = int64_t{matrix.layout.heads} * matrix.layout.rows * blocks;
  PlainMatrix plain{std::vector<std::byte>(all * kBlockColumns / 2), std::vector<float>(all)};
  copy_each_row(matrix, pool, [&](const std::byte* panel, int r, int64_t row) {
    for (int index = 0; index < blocks; ++index) {
      const CodedBlock block = reader.read(panel, r, index);
      const auto quad = [&](int number) {
        const CodePiece piece = pieces_of(4, number).low;
        return load<uint32_t>(block.bits.data(), piece.word) >> piece.at & piece.mask();
      };
      const int64_t place = row * blocks + index;
      for (int w = 0; w < kWords; ++w)
        store<uint32_t>(plain.codes.data(), place * kWords + w, quad(w) | quad(kWords + w) << 4);
      plain.scales[place] = std::ldexp(1.0F, static_cast<int>(block.scale) - 127);
    }
  });
  return plain;
}

}  // namespace

PlainMatrix make_plain(const PackedMatrix& matrix, ThreadPool& pool) {
  const MatrixLayout& layout = matrix.layout;
  if (layout.format == WeightFormat::kMxfp4) return make_plain_mxfp4(matrix, pool);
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
  copy_each_row(matrix, pool, [&](const std::byte* panel, int r, int64_t row) {
    copy_row(layout.format, panel, places[r], &plain.codes[row * row_bytes]);
    for (int block = 0; block < blocks; ++block) {
      plain.scales[row * blocks + block] =
          decode_weight(layout, panel, r, block * layout.columns_per_scale()).scale;
    }
  });
  return plain;
}

}  // namespace abyssal
