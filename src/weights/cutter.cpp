#include "weights/cutter.h"

#include <algorithm>
#include <numeric>

#include "formats/coded_block.h"
#include "formats/panel_decoder.h"

namespace abyssal {
namespace {

// For each row of the shard, that of the whole. A matrix with several heads keeps all its rows.
std::vector<int> source_rows(const PlannedWeight& weight) {
  std::vector<int> rows;
  if (weight.spec.role == Role::kPerHead) {
    rows.resize(weight.layout.rows);
    std::iota(rows.begin(), rows.end(), 0);
    return rows;
  }
  for (int part = 0, start = 0; part < std::ssize(weight.spec.parts);
       start += weight.spec.parts[part++].rows) {
    const Range kept = weight.shard.rows[part];
    for (int row = kept.first; row < kept.end(); ++row) rows.push_back(start + row);
  }
  return rows;
}

class PanelCutter {
 public:
  PanelCutter(const PlannedWeight& weight, const CheckedFile& file)
      : layout_(weight.layout), slice_(weight.shard), whole_(slice_.whole), file_(file) {}

  void cut(int head, std::span<const int> rows, std::byte* panel) const {
    if (!lies_in_one_run(rows)) {
      return is_integer(layout_.format) ? move_blocks(head, rows, panel)
                                        : repack(head, rows, panel);
    }
    MatrixLayout before = whole_;
    before.columns = slice_.first_column;
    file_.read(panel_offset(head, rows[0]) + before.panel_bytes(),
               {panel, static_cast<size_t>(layout_.panel_bytes())});
  }

 private:
  int64_t panel_offset(int head, int row) const {
    const int64_t first = int64_t{slice_.first_head + head} * whole_.panels_per_head();
    return slice_.whole_offset + (first + row / kPanelRows) * whole_.panel_bytes();
  }

  // Whether the file has these very bytes, with zeros as their padding.
  bool lies_in_one_run(std::span<const int> rows) const {
    const bool whole_panel = rows[0] % kPanelRows == 0 &&
                             rows.back() + 1 == std::min(rows[0] + kPanelRows, whole_.rows) &&
                             rows.back() + 1 - rows[0] == std::ssize(rows);
    const int end = slice_.first_column + layout_.columns;
    const int step = is_integer(layout_.format) ? layout_.span_columns() : kBlockColumns;
    return whole_panel && layout_.format == whole_.format &&
           layout_.scale_group == whole_.scale_group && slice_.first_column % step == 0 &&
           (end % kBlockColumns == 0 || end == whole_.columns);
  }

  // Calls visit(lane in the shard, lane in the whole, the whole's panel).
  template <typename Visit>
  void for_each_row(int head, std::span<const int> rows, const Visit& visit) const {
    std::vector<std::byte> bytes(whole_.panel_bytes());
    for (int r = 0; r < std::ssize(rows); ++r) {
      if (r == 0 || rows[r] / kPanelRows != rows[r - 1] / kPanelRows)
        file_.read(panel_offset(head, rows[r]), bytes);
      visit(r, rows[r] % kPanelRows, PackedMatrix{whole_, bytes.data()});
    }
  }

  void move_blocks(int head, std::span<const int> rows, std::byte* panel) const {
    const BlockLayout from(whole_);
    const BlockLayout to(layout_);
    const int first = slice_.first_column / kBlockColumns;
    for_each_row(head, rows, [&](int r, int lane, const PackedMatrix& source) {
      for (int index = 0; index < layout_.scales_per_row(); ++index)
        to.write(from.read(source.data, lane, first + index), panel, r, index);
    });
  }

  void repack(int head, std::span<const int> rows, std::byte* panel) const {
    std::vector<float> codes(int64_t{layout_.padded_columns()} * kPanelRows);
    std::vector<float> scales(int64_t{layout_.scales_per_row()} * kPanelRows);
    std::vector<float> values(whole_.columns);
    const bool keeps_codes = has_scales(layout_.format);
    for_each_row(head, rows, [&](int r, int lane, const PackedMatrix& source) {
      if (!keeps_codes) source.unpack_row(0, lane, values.data());
      for (int c = 0; c < layout_.columns; ++c) {
        const int column = slice_.first_column + c;
        const auto [code, scale] = keeps_codes ? decode_weight(whole_, source.data, lane, column)
                                               : DecodedWeight{values[column]};
        codes[int64_t{c} * kPanelRows + r] = code;
        scales[int64_t{c / layout_.columns_per_scale()} * kPanelRows + r] = scale;
      }
    });
    pack_panel(layout_, codes.data(), scales.data(), panel);
  }

  const MatrixLayout& layout_;
  const ShardSlice& slice_;
  const MatrixLayout& whole_;
  const CheckedFile& file_;
};

}  // namespace

void cut_weight(const PlannedWeight& weight, const CheckedFile& file, ThreadPool& pool,
                std::byte* out) {
  const std::vector<int> rows = source_rows(weight);
  if (weight.spec.role == Role::kVector) {
    const int64_t row_bytes = std::max(weight.spec.columns, 1) * int64_t{sizeof(float)};
    std::vector<std::byte> whole(weight.shard.whole.rows * row_bytes);
    file.read(weight.shard.whole_offset, whole);
    for (const int row : rows) out = std::copy_n(&whole[row * row_bytes], row_bytes, out);
    return;
  }
  const MatrixLayout& layout = weight.layout;
  const PanelCutter cutter(weight, file);
  pool.run(layout.panels(), [&](int index, int) {
    const int first = index % layout.panels_per_head() * kPanelRows;
    cutter.cut(index / layout.panels_per_head(),
               std::span(rows).subspan(first, std::min(kPanelRows, layout.rows - first)),
               out + index * layout.panel_bytes());
  });
}

}  // namespace abyssal
