#include "weights/cutter.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>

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
  explicit PanelCutter(const PlannedWeight& weight)
      : layout_(weight.layout), slice_(weight.shard), whole_(slice_.whole) {}

  // Of the whole's panel with that row, which must be among those given to fetch().
  int64_t panel_offset(int head, int row) const {
    const int64_t first = int64_t{slice_.first_head + head} * whole_.panels_per_head();
    return slice_.whole_offset + (first + row / kPanelRows) * whole_.panel_bytes();
  }

  // Neighbours come in one read.
  void fetch(const CheckedFile& file, ReadBuffer& buffer, const std::set<int64_t>& offsets) {
    const int64_t each = whole_.panel_bytes();
    for (auto next = offsets.begin(); next != offsets.end();) {
      const int64_t first = *next;
      int64_t end = first;
      for (; next != offsets.end() && *next == end; ++next) end += each;
      const std::byte* run = file.read(buffer, first, end - first);
      for (int64_t at = first; at < end; at += each) fetched_[at] = run + (at - first);
    }
  }

  void cut(int head, std::span<const int> rows, std::byte* panel) const {
    if (!lies_in_one_run(rows)) {
      return is_integer(layout_.format) ? move_blocks(head, rows, panel)
                                        : repack(head, rows, panel);
    }
    MatrixLayout before = whole_;
    before.columns = slice_.first_column;
    std::copy_n(fetched_.at(panel_offset(head, rows[0])) + before.panel_bytes(),
                layout_.panel_bytes(), panel);
  }

 private:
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
    for (int r = 0; const int row : rows)
      visit(r++, row % kPanelRows, PackedMatrix{whole_, fetched_.at(panel_offset(head, row))});
  }

  void move_blocks(int head, std::span<const int> rows, std::byte* panel) const {
    const BlockLayout from(whole_);
    const BlockLayout to(layout_);
    const int first = slice_.first_column / kBlockColumns;
    std::fill_n(panel, layout_.panel_bytes(), std::byte{0});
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
  std::map<int64_t, const std::byte*> fetched_;
};

// A unit is one of the pieces that have a checksum each.
class WholeCopier final : public WeightReader {
 public:
  WholeCopier(const PlannedWeight& weight, const CheckedFile& file)
      : file_(file), offset_(weight.shard.whole_offset), bytes_(weight.bytes()) {}

  int units() const override { return static_cast<int>(pieces_in(bytes_)); }
  int64_t unit_bytes() const override { return kPieceBytes; }

  void read(Range units, ReaderScratch& scratch, std::byte* out) const override {
    scratch.buffer.clear();
    const int64_t first = units.first * kPieceBytes;
    const int64_t count = std::min(units.count * kPieceBytes, bytes_ - first);
    std::copy_n(file_.read(scratch.buffer, offset_ + first, count), count, out + first);
  }

 private:
  const CheckedFile& file_;
  int64_t offset_;
  int64_t bytes_;
};

// A unit is enough panels that the pieces at its two ends add little.
class ShardCutter final : public WeightReader {
 public:
  ShardCutter(PlannedWeight weight, const CheckedFile& file)
      : weight_(std::move(weight)), file_(file) {}

  int units() const override {
    return weight_.spec.role == Role::kVector ? 1 : ceil_div(weight_.layout.panels(), run());
  }
  int64_t unit_bytes() const override { return kUnitBytes; }

  void read(Range units, ReaderScratch& scratch, std::byte* out) const override {
    scratch.buffer.clear();
    const std::vector<int> rows = source_rows(weight_);
    if (weight_.spec.role == Role::kVector) return read_vector(rows, scratch.buffer, out);

    const MatrixLayout& layout = weight_.layout;
    const int panels = layout.panels_per_head();
    const auto rows_of = [&](int index) {
      const int first = index % panels * kPanelRows;
      return std::span(rows).subspan(first, std::min(kPanelRows, layout.rows - first));
    };
    const int begin = units.first * run();
    const int end = std::min(units.end() * run(), layout.panels());
    PanelCutter cutter(weight_);
    std::set<int64_t> offsets;
    for (int index = begin; index < end; ++index) {
      for (const int row : rows_of(index)) offsets.insert(cutter.panel_offset(index / panels, row));
    }
    cutter.fetch(file_, scratch.buffer, offsets);
    for (int index = begin; index < end; ++index)
      cutter.cut(index / panels, rows_of(index), out + index * layout.panel_bytes());
  }

 private:
  static constexpr int64_t kUnitBytes = 5 * kPieceBytes;

  int run() const {
    return static_cast<int>(std::max<int64_t>(kUnitBytes / weight_.shard.whole.panel_bytes(), 1));
  }

  void read_vector(std::span<const int> rows, ReadBuffer& buffer, std::byte* out) const {
    const int64_t row_bytes = std::max(weight_.spec.columns, 1) * int64_t{sizeof(float)};
    const std::byte* whole =
        file_.read(buffer, weight_.shard.whole_offset, weight_.shard.whole.rows * row_bytes);
    for (const int row : rows) out = std::copy_n(whole + row * row_bytes, row_bytes, out);
  }

  PlannedWeight weight_;
  const CheckedFile& file_;
};

}  // namespace

OpenWeight cutting_from(const CheckedFile& file) {
  return [&file](const PlannedWeight& weight, ThreadPool&) -> std::unique_ptr<WeightReader> {
    if (weight.layout == weight.shard.whole) return std::make_unique<WholeCopier>(weight, file);
    return std::make_unique<ShardCutter>(weight, file);
  };
}

}  // namespace abyssal
