#include "weights/pack.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/error.h"
#include "formats/names.h"
#include "formats/quantize.h"
#include "weights/balance.h"

namespace abyssal {
namespace {

using Readers = std::vector<std::unique_ptr<TensorReader>>;

constexpr float kF16Max = 65504;

// Whether the source's codes can be packed as they are, as blocks or one by one.
bool is_kept(const PlannedWeight& weight, const Readers& readers, bool as_blocks) {
  const WeightFormat format = weight.layout.format;
  return has_scales(format) && !(as_blocks && weight.spec.slice.transposed) &&
         std::ranges::all_of(readers, [&](const auto& reader) {
           return reader->encoding().format == format && reader->has_blocks() == as_blocks;
         });
}

// Calls visit(part, its first row, count, index among the rows) for rows of a shard, which may run
// on from one part into the next.
template <typename Visit>
void for_each_part(const ShardSlice& shard, int first_row, int rows, const Visit& visit) {
  for (int part = 0, part_start = 0; part < std::ssize(shard.rows);
       part_start += shard.rows[part++].count) {
    const Range kept = shard.rows[part];
    const int begin = std::max(first_row, part_start);
    const int count = std::min(first_row + rows, part_start + kept.count) - begin;
    if (count > 0) visit(part, kept.first + begin - part_start, count, begin - first_row);
  }
}

void copy_blocks(const PlannedWeight& weight, const Readers& readers, ReadBuffer& buffer,
                 int first_row, int rows, std::byte* panel) {
  const MatrixLayout& layout = weight.layout;
  const BlockLayout places(layout);
  const int first_block = weight.shard.first_column / kBlockColumns;
  if (rows < kPanelRows) std::fill_n(panel, layout.panel_bytes(), std::byte{0});
  for_each_part(weight.shard, first_row, rows, [&](int part, int first, int count, int lane) {
    const std::vector<CodedBlock> blocks = readers[part]->read_blocks(buffer, first, count);
    const int64_t stride = std::ssize(blocks) / count;
    for (int index = 0, end = layout.scales_per_row(); index < end; ++index) {
      for (int r = 0; r < count; ++r)
        places.write(blocks[r * stride + first_block + index], panel, lane + r, index);
    }
  });
}

// Half a block of the source is one column of a panel of q8t.
void transpose_blocks(const PlannedWeight& weight, const TensorReader& reader, ReadBuffer& buffer,
                      int first_row, std::byte* head) {
  const MatrixLayout& layout = weight.layout;
  std::fill_n(head, layout.panels_per_head() * layout.panel_bytes(), std::byte{0});
  const std::vector<CodedBlock> blocks = reader.read_blocks(buffer, first_row, layout.columns);
  const int64_t stride = layout.rows / kBlockColumns;
  for (int64_t i = 0; i < std::ssize(blocks); ++i) {
    const Levels block = levels_of(reader.encoding().format, blocks[i]);
    for (int64_t half = 0; half < 2; ++half) {
      std::byte* column = head + (i % stride * 2 + half) * layout.panel_bytes() +
                          i / stride * (kQ8tScaleBytes + kPanelRows);
      store(column, 0, std::array{block.scales[half], block.bases[half]});
      std::memcpy(column + kQ8tScaleBytes, &block.levels[half * kPanelRows], kPanelRows);
    }
  }
}

// Turns source rows into panels, by way of floats.
class PanelPacker {
 public:
  PanelPacker(const PlannedWeight& weight, const Readers& readers,
              std::span<const float> column_factors, ReaderScratch& scratch)
      : spec_(weight.spec),
        layout_(weight.layout),
        slice_(weight.shard),
        readers_(readers),
        column_factors_(column_factors),
        source_columns_(spec_.parts[0].columns),
        keeps_codes_(is_kept(weight, readers, false)),
        buffer_(scratch.buffer),
        codes_(scratch.codes),
        scales_(scratch.scales),
        panel_codes_(scratch.panel_codes),
        panel_scales_(scratch.panel_scales) {}

  void read(int first_row, int rows) {
    codes_.resize(rows * source_columns_);
    scales_.resize(codes_.size());
    for_each_part(slice_, first_row, rows, [&](int part, int first, int count, int index) {
      float* codes = &codes_[index * source_columns_];
      float* scales = &scales_[index * source_columns_];
      readers_[part]->read(buffer_, first, count, codes, scales);
      if (!keeps_codes_ && has_scales(readers_[part]->encoding().format)) {
        std::transform(codes, codes + count * source_columns_, scales, codes, std::multiplies());
      }
    });
    for (int row = 0; row < rows; ++row) {
      float* values = &codes_[row * source_columns_];
      std::transform(column_factors_.begin(), column_factors_.end(), values, values,
                     std::multiplies());
    }
  }

  // Packs `rows` rows of what was read, from `first_row`: or so many columns, if it is transposed.
  void pack(int first_row, int rows, std::byte* panel) {
    gather(codes_, first_row, rows, 1, layout_.padded_columns(), panel_codes_);
    // Elsewhere these reach the logits. Codes have no room for them, and an indexer only ranks.
    const bool would_hide = has_scales(layout_.format) || spec_.only_ranks;
    if (would_hide && !std::isfinite(max_magnitude(panel_codes_))) reject("holds NaN or infinity");
    if (has_scales(layout_.format)) {
      if (keeps_codes_) {
        gather(scales_, first_row, rows, layout_.columns_per_scale(), layout_.scales_per_row(),
               panel_scales_);
      } else {
        panel_scales_.resize(int64_t{layout_.scales_per_row()} * kPanelRows);
        quantize_panel(layout_, panel_codes_.data(), panel_scales_.data());
      }
      if (is_integer(layout_.format) && !(max_magnitude(panel_scales_) <= kF16Max)) {
        reject("has values too large for its scales");
      }
    }
    pack_panel(layout_, panel_codes_.data(), panel_scales_.data(), panel);
  }

 private:
  // out[i][r] = column i * step of row r, and zero past the edges.
  void gather(const std::vector<float>& source, int first_row, int rows, int step, int count,
              std::vector<float>& out) const {
    out.assign(int64_t{count} * kPanelRows, 0);
    const int64_t row_stride = spec_.slice.transposed ? 1 : source_columns_;
    const int64_t column_stride = (spec_.slice.transposed ? source_columns_ : 1) * step;
    const int present = ceil_div(layout_.columns, step);
    for (int first = 0; first < present; first += kBlockColumns) {
      const int end = std::min(first + kBlockColumns, present);
      for (int r = 0; r < rows; ++r) {
        const float* row = &source[(first_row + r) * row_stride + slice_.first_column];
        for (int64_t i = first; i < end; ++i) out[i * kPanelRows + r] = row[i * column_stride];
      }
    }
  }

  [[noreturn]] void reject(const char* complaint) const {
    std::string names;
    for (const Part& part : spec_.parts)
      names += (names.empty() ? "" : " or ") + quote(part.tensor);
    fail("tensor ", names, " can't be used as ", name_of(layout_.format), ": it ", complaint);
  }

  const WeightSpec& spec_;
  const MatrixLayout& layout_;
  const ShardSlice& slice_;
  const Readers& readers_;
  std::span<const float> column_factors_;  // May be empty.
  int64_t source_columns_;
  bool keeps_codes_;
  ReadBuffer& buffer_;
  std::vector<float>& codes_;
  std::vector<float>& scales_;
  std::vector<float>& panel_codes_;
  std::vector<float>& panel_scales_;
};

// The faults that a vector or a table would not show in the logits.
void check_floats(const WeightSpec& spec, const Part& part, std::span<const float> values) {
  require(!spec.only_ranks || std::isfinite(max_magnitude(values)), "tensor ", quote(part.tensor),
          " holds NaN or infinity");
  if (part.index_bound > 0) check_indices(part.tensor, values, part.columns, part.index_bound);
}

void copy_floats(const PlannedWeight& weight, const Readers& readers, ReadBuffer& buffer,
                 std::span<const float> divisors, std::byte* out) {
  std::memset(out, 0, weight.bytes());
  auto* const values = reinterpret_cast<float*>(out);
  for (size_t i = 0, first = 0; i < readers.size(); ++i) {
    const Range rows = weight.shard.rows[i];
    const int64_t count = int64_t{rows.count} * std::max(weight.spec.columns, 1);
    std::vector<float> scales(has_scales(readers[i]->encoding().format) ? count : 0);
    readers[i]->read(buffer, rows.first, rows.count, values + first, scales.data());
    std::transform(scales.begin(), scales.end(), values + first, values + first, std::multiplies());
    check_floats(weight.spec, weight.spec.parts[i], std::span(values + first, count));
    first += count;
  }
  for (size_t i = 0; i < divisors.size(); ++i) values[i] /= divisors[i];
}

// Errors that only the draft layer has say how to do without it.
template <typename Work>
auto with_advice(const WeightSpec& spec, const Work& work) {
  try {
    return work();
  } catch (const FileChanged&) {
    throw;
  } catch (const Error& error) {
    if (!spec.draft) throw;
    fail(error.what(), "; draft_tokens=0 does without the draft layer");
  }
}

// A unit is a panel, a head of a transposed weight, or all of a vector.
class Packer final : public WeightReader {
 public:
  Packer(PlannedWeight weight, WeightSource& source, ThreadPool& pool)
      : weight_(std::move(weight)) {
    const WeightSpec& spec = weight_.spec;
    for (const Part& part : spec.parts) readers_.push_back(source.open(part, spec.role));
    if (!spec.balanced.empty()) factors_ = balancing_factors(spec.balanced, source, pool);
  }

  int units() const override {
    if (weight_.spec.role == Role::kVector) return 1;
    return weight_.spec.slice.transposed ? weight_.layout.heads : weight_.layout.panels();
  }

  int64_t unit_bytes() const override {
    const int rows = weight_.spec.slice.transposed ? weight_.layout.columns : kPanelRows;
    return std::max(rows * readers_[0]->row_bytes(), weight_.bytes() / units());
  }

  void read(Range units, ReaderScratch& scratch, std::byte* out) const override {
    scratch.buffer.clear();
    with_advice(weight_.spec, [&] {
      if (weight_.spec.role == Role::kVector)
        return copy_floats(weight_, readers_, scratch.buffer, factors_, out);
      if (units.first == 0)
        std::fill(out + weight_.layout.bytes(), out + weight_.bytes(), std::byte{0});
      weight_.spec.slice.transposed ? read_heads(units, scratch, out)
                                    : read_panels(units, scratch, out);
    });
  }

 private:
  int head_start(int head) const {
    return (weight_.shard.first_head + head) * weight_.spec.slice.stride +
           weight_.spec.slice.offset;
  }
  int first_row_of(int panel) const {
    const int panels = weight_.layout.panels_per_head();
    return head_start(panel / panels) + panel % panels * kPanelRows;
  }
  int rows_in(int panel) const {
    return std::min(kPanelRows,
                    weight_.layout.rows - panel % weight_.layout.panels_per_head() * kPanelRows);
  }

  void read_heads(Range heads, ReaderScratch& scratch, std::byte* out) const {
    const MatrixLayout& layout = weight_.layout;
    const int panels = layout.panels_per_head();
    PanelPacker packer(weight_, readers_, factors_, scratch);
    for (int head = heads.first; head < heads.end(); ++head) {
      std::byte* bytes = out + head * (panels * layout.panel_bytes());
      if (layout.format == WeightFormat::kQ8T) {
        transpose_blocks(weight_, *readers_[0], scratch.buffer, head_start(head), bytes);
        continue;
      }
      packer.read(head_start(head), layout.columns);
      for (int panel = 0; panel < panels; ++panel)
        packer.pack(panel * kPanelRows, rows_in(panel), bytes + panel * layout.panel_bytes());
    }
  }

  void read_panels(Range panels, ReaderScratch& scratch, std::byte* out) const {
    const int begin = first_row_of(panels.first);
    const int end = first_row_of(panels.end() - 1) + rows_in(panels.end() - 1);
    for_each_part(weight_.shard, begin, end - begin, [&](int part, int first, int count, int) {
      readers_[part]->fetch(scratch.buffer, first, count);
    });

    const bool in_blocks = is_kept(weight_, readers_, true);
    PanelPacker packer(weight_, readers_, factors_, scratch);
    for (int panel = panels.first; panel < panels.end(); ++panel) {
      const int first_row = first_row_of(panel);
      const int rows = rows_in(panel);
      std::byte* bytes = out + panel * weight_.layout.panel_bytes();
      if (repack(scratch.buffer, first_row, rows, bytes)) continue;
      if (in_blocks) {
        copy_blocks(weight_, readers_, scratch.buffer, first_row, rows, bytes);
      } else {
        packer.read(first_row, rows);
        packer.pack(0, rows, bytes);
      }
    }
  }

  // The quick way, for a whole panel of one part whose values stay as they are.
  bool repack(ReadBuffer& buffer, int first_row, int rows, std::byte* panel) const {
    const MatrixLayout& layout = weight_.layout;
    const int first_column = weight_.shard.first_column;
    const bool needs_a_look = weight_.spec.only_ranks && !has_scales(layout.format);
    if (needs_a_look || !factors_.empty() || layout.columns % kBlockColumns != 0) return false;
    bool is_done = false;
    for_each_part(weight_.shard, first_row, rows, [&](int part, int first, int count, int) {
      const TensorReader& reader = *readers_[part];
      is_done = count == kPanelRows && reader.encoding().format == layout.format &&
                reader.read_panel(buffer, first, first_column, layout, panel);
    });
    return is_done;
  }

  PlannedWeight weight_;
  Readers readers_;
  std::vector<float> factors_;  // Empty unless it is balanced.
};

}  // namespace

void check_indices(const std::string& table, std::span<const float> values, int columns,
                   int bound) {
  for (int64_t i = 0; const float value : values) {
    if (!(value >= 0 && value < static_cast<float>(bound) && value == std::floor(value))) {
      fail("row ", i / columns, " of the table ", quote(table), " holds ", value,
           ", but must hold whole numbers from 0 to ", bound - 1);
    }
    ++i;
  }
}

OpenWeight packing_from(WeightSource& source) {
  return [&source](const PlannedWeight& weight, ThreadPool& pool) {
    return with_advice(weight.spec, [&] { return std::make_unique<Packer>(weight, source, pool); });
  };
}

}  // namespace abyssal
