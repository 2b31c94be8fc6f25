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

void copy_blocks(const PlannedWeight& weight, const Readers& readers, int first_row, int rows,
                 std::byte* panel) {
  const MatrixLayout& layout = weight.layout;
  const BlockLayout places(layout);
  const int first_block = weight.shard.first_column / kBlockColumns;
  if (rows < kPanelRows) std::fill_n(panel, layout.panel_bytes(), std::byte{0});
  for_each_part(weight.shard, first_row, rows, [&](int part, int first, int count, int lane) {
    const std::vector<CodedBlock> blocks = readers[part]->read_blocks(first, count);
    const int64_t stride = std::ssize(blocks) / count;
    for (int index = 0, end = layout.scales_per_row(); index < end; ++index) {
      for (int r = 0; r < count; ++r)
        places.write(blocks[r * stride + first_block + index], panel, lane + r, index);
    }
  });
}

// Half a block of the source is one column of a panel of q8t.
void transpose_blocks(const PlannedWeight& weight, const TensorReader& reader, int first_row,
                      std::byte* head) {
  const MatrixLayout& layout = weight.layout;
  std::fill_n(head, layout.panels_per_head() * layout.panel_bytes(), std::byte{0});
  const std::vector<CodedBlock> blocks = reader.read_blocks(first_row, layout.columns);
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

// One thread's buffers for turning source rows into panels.
class PanelPacker {
 public:
  PanelPacker(const PlannedWeight& weight, const Readers& readers,
              std::span<const float> column_factors)
      : spec_(weight.spec),
        layout_(weight.layout),
        slice_(weight.shard),
        readers_(readers),
        column_factors_(column_factors),
        source_columns_(spec_.parts[0].columns),
        keeps_codes_(is_kept(weight, readers, false)) {}

  void read(int first_row, int rows) {
    codes_.resize(rows * source_columns_);
    scales_.resize(codes_.size());
    for_each_part(slice_, first_row, rows, [&](int part, int first, int count, int index) {
      float* codes = &codes_[index * source_columns_];
      float* scales = &scales_[index * source_columns_];
      readers_[part]->read(first, count, codes, scales);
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
  std::vector<float> codes_;
  std::vector<float> scales_;
  std::vector<float> panel_codes_;
  std::vector<float> panel_scales_;
};

// The faults that a vector or a table would not show in the logits.
void check_floats(const WeightSpec& spec, const Part& part, std::span<const float> values) {
  require(!spec.only_ranks || std::isfinite(max_magnitude(values)), "tensor ", quote(part.tensor),
          " holds NaN or infinity");
  if (part.index_bound > 0) check_indices(part.tensor, values, part.columns, part.index_bound);
}

void copy_floats(const PlannedWeight& weight, const Readers& readers,
                 std::span<const float> divisors, std::byte* out) {
  std::memset(out, 0, weight.bytes());
  auto* const values = reinterpret_cast<float*>(out);
  for (size_t i = 0, first = 0; i < readers.size(); ++i) {
    const Range rows = weight.shard.rows[i];
    const int64_t count = int64_t{rows.count} * std::max(weight.spec.columns, 1);
    std::vector<float> scales(has_scales(readers[i]->encoding().format) ? count : 0);
    readers[i]->read(rows.first, rows.count, values + first, scales.data());
    std::transform(scales.begin(), scales.end(), values + first, values + first, std::multiplies());
    check_floats(weight.spec, weight.spec.parts[i], std::span(values + first, count));
    first += count;
  }
  for (size_t i = 0; i < divisors.size(); ++i) values[i] /= divisors[i];
}

void pack(const PlannedWeight& weight, WeightSource& source, ThreadPool& pool, std::byte* out) {
  const WeightSpec& spec = weight.spec;
  Readers readers;
  for (const Part& part : spec.parts) readers.push_back(source.open(part, spec.role));

  const std::vector<float> factors =
      spec.balanced.empty() ? std::vector<float>() : balancing_factors(spec.balanced, source, pool);

  if (spec.role == Role::kVector) return copy_floats(weight, readers, factors, out);

  const MatrixLayout& layout = weight.layout;
  std::fill(out + layout.bytes(), out + weight.bytes(), std::byte{0});
  const int panels = layout.panels_per_head();
  std::vector<PanelPacker> packers(pool.size(), PanelPacker(weight, readers, factors));
  const auto head_start = [&](int head) {
    return (weight.shard.first_head + head) * spec.slice.stride + spec.slice.offset;
  };
  const auto rows_in = [&](int panel) {
    return std::min(kPanelRows, layout.rows - panel * kPanelRows);
  };
  if (spec.slice.transposed) {
    pool.run(layout.heads, [&](int head, int worker) {
      std::byte* bytes = out + head * (panels * layout.panel_bytes());
      if (layout.format == WeightFormat::kQ8T)
        return transpose_blocks(weight, *readers[0], head_start(head), bytes);
      packers[worker].read(head_start(head), layout.columns);
      for (int panel = 0; panel < panels; ++panel) {
        packers[worker].pack(panel * kPanelRows, rows_in(panel),
                             bytes + panel * layout.panel_bytes());
      }
    });
  } else {
    const bool in_blocks = is_kept(weight, readers, true);
    pool.run(layout.panels(), [&](int index, int worker) {
      const int panel = index % panels;
      const int first_row = head_start(index / panels) + panel * kPanelRows;
      std::byte* bytes = out + index * layout.panel_bytes();
      if (in_blocks) return copy_blocks(weight, readers, first_row, rows_in(panel), bytes);
      packers[worker].read(first_row, rows_in(panel));
      packers[worker].pack(0, rows_in(panel), bytes);
    });
  }
}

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

void pack_weight(const PlannedWeight& weight, WeightSource& source, ThreadPool& pool,
                 std::byte* out) {
  try {
    pack(weight, source, pool, out);
  } catch (const Error& error) {
    if (!weight.spec.draft) throw;
    fail(error.what(), "; draft_tokens=0 does without the draft layer");
  }
}

}  // namespace abyssal
