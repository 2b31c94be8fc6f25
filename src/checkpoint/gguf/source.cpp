#include "checkpoint/gguf/source.h"

#include <algorithm>
#include <map>

#include "checkpoint/gguf/engram_tensors.h"
#include "checkpoint/gguf/tensor_names.h"
#include "checkpoint/gguf/types.h"
#include "checkpoint/mismatch.h"
#include "checkpoint/stored_tensor.h"
#include "core/error.h"

namespace abyssal::gguf {
namespace {

class Reader final : public TensorReader {
 public:
  // A vector's rows are single numbers.
  Reader(const TensorInfo& info, const Type& type, std::string name, int64_t first_row,
         int64_t columns)
      : TensorReader({type.format, 1, type.columns}),
        file_(*info.file),
        type_(type),
        name_(std::move(name)),
        columns_(columns),
        row_bytes_(type.row_bytes(columns)),
        offset_(info.offset),
        first_row_(first_row) {}

  int64_t row_bytes() const override { return row_bytes_; }

  // Interleaved rows are read whole.
  void fetch(ReadBuffer& buffer, int first_row, int rows) const override {
    const int skipped = before(first_row);
    read_rows(buffer, first_row - skipped, round_up(skipped + rows, type_.rows));
  }

  void read(ReadBuffer& buffer, int first_row, int rows, float* codes,
            float* scales) const override {
    if (has_blocks())
      return widen_blocks(type_.format, read_blocks(buffer, first_row, rows), codes, scales);
    const std::byte* bytes = read_rows(buffer, first_row, rows);
    if (type_.number != kInt32) return widen_codes(type_.format, bytes, rows * columns_, codes);
    for (int64_t i = 0; i < rows * columns_; ++i)
      codes[i] = static_cast<float>(load<int32_t>(bytes, i));
  }

  bool has_blocks() const override { return type_.repack != nullptr; }

  std::vector<CodedBlock> read_blocks(ReadBuffer& buffer, int first_row, int rows) const override {
    const MatrixLayout layout{type_.format, 1, kPanelRows, static_cast<int>(columns_),
                              type_.columns};
    std::vector<CodedBlock> blocks(rows * (columns_ / kBlockColumns));
    std::vector<std::byte> padded(kPanelRows * row_bytes_ + ReadBuffer::kSlack);
    std::vector<std::byte> panel(layout.panel_bytes());
    for (int done = 0; done < rows;) {
      const int skipped = before(first_row + done);
      const int count = std::min(rows - done, kPanelRows - skipped);
      const int stored = round_up(skipped + count, type_.rows);
      std::copy_n(read_rows(buffer, first_row + done - skipped, stored), stored * row_bytes_,
                  padded.data());
      repack(padded.data(), 0, layout.columns, panel.data());
      read_coded_blocks(layout, panel.data(), skipped, count,
                        &blocks[done * (columns_ / kBlockColumns)]);
      done += count;
    }
    return blocks;
  }

  bool read_panel(ReadBuffer& buffer, int first_row, int first_column, const MatrixLayout& layout,
                  std::byte* panel) const override {
    const bool in_whole_blocks =
        first_column % type_.columns == 0 && layout.columns % type_.columns == 0 &&
        (!has_block_groups(layout.format) || layout.scale_group == type_.columns);
    if (!in_whole_blocks || before(first_row) > 0) return false;
    const std::byte* rows = read_rows(buffer, first_row, kPanelRows);
    if (has_blocks()) {
      repack(rows, first_column, layout.columns, panel);
    } else {
      repack_floats(layout, {rows + int64_t{first_column} * type_.bytes, row_bytes_}, panel);
    }
    return true;
  }

 private:
  // The rows that are interleaved with it, and come first.
  int before(int row) const { return static_cast<int>((first_row_ + row) % type_.rows); }

  void repack(const std::byte* rows, int first_column, int columns, std::byte* panel) const {
    if (!type_.repack({rows, row_bytes_}, first_column / type_.columns, columns / type_.columns,
                      panel))
      fail("tensor ", quote(name_), " in ", file_.name(), " holds NaN or infinity");
  }

  const std::byte* read_rows(ReadBuffer& buffer, int first_row, int rows) const {
    return buffer.read(file_, offset_ + (first_row_ + first_row) * row_bytes_, rows * row_bytes_);
  }

  const File& file_;
  const Type& type_;
  std::string name_;
  int64_t columns_;
  int64_t row_bytes_;
  int64_t offset_;
  int64_t first_row_;
};

// The left or the right half of a matrix, which ends between two of its blocks.
class HalfReader final : public TensorReader {
 public:
  HalfReader(std::unique_ptr<TensorReader> whole, int half, int columns)
      : TensorReader(whole->encoding()), whole_(std::move(whole)), half_(half), columns_(columns) {}

  int64_t row_bytes() const override { return whole_->row_bytes(); }

  void fetch(ReadBuffer& buffer, int first_row, int rows) const override {
    whole_->fetch(buffer, first_row, rows);
  }

  void read(ReadBuffer& buffer, int first_row, int rows, float* codes,
            float* scales) const override {
    if (has_blocks())
      return widen_blocks(encoding().format, read_blocks(buffer, first_row, rows), codes, scales);
    std::vector<float> both(2 * columns_ * rows);
    whole_->read(buffer, first_row, rows, both.data(), nullptr);
    keep_half(both, columns_, codes);
  }

  bool has_blocks() const override { return whole_->has_blocks(); }

  std::vector<CodedBlock> read_blocks(ReadBuffer& buffer, int first_row, int rows) const override {
    const std::vector<CodedBlock> both = whole_->read_blocks(buffer, first_row, rows);
    std::vector<CodedBlock> blocks(both.size() / 2);
    keep_half(both, columns_ / kBlockColumns, blocks.data());
    return blocks;
  }

 private:
  template <typename T>
  void keep_half(const std::vector<T>& both, int64_t width, T* out) const {
    for (int64_t at = half_ * width; at < std::ssize(both); at += 2 * width)
      out = std::copy_n(&both[at], width, out);
  }

  std::unique_ptr<TensorReader> whole_;
  int half_;
  int64_t columns_;
};

// All of them at once, so that nobody finds them out one download at a time.
[[noreturn]] void refuse_types(const Archive& archive) {
  constexpr size_t kMostNamed = 128;  // More than there are.
  std::map<uint32_t, std::string> examples;
  for (const auto& [name, info] : archive.tensors()) {
    if (find_type(info.type) == nullptr && !is_fp8_table(archive, name) &&
        examples.size() < kMostNamed)
      examples.emplace(info.type, name);
  }
  std::string list;
  for (const auto& [type, name] : examples)
    list += concat(list.empty() ? "" : ", ", type_name(type), " (as in ", quote(name), ')');
  throw TensorMismatch(archive.name(), " has tensors of ", examples.size() > 1 ? "types" : "a type",
                       " that abyssal doesn't run: ", list);
}

}  // namespace

std::unique_ptr<TensorReader> Source::open(const Part& part, Role role) {
  if (auto values = implied_engram_values(archive_, part))
    return read_given(*std::move(values), part.columns);
  const auto [name, expert, matrices_each, matrix, half] = address_of(part.tensor, archive_);
  const TensorInfo* info = archive_.find(name);
  if (info == nullptr) throw TensorMismatch(archive_.name(), " has no tensor ", quote(name));
  const auto reject = [&, &name = name](const auto&... complaint) {
    fail("tensor ", quote(name), " in ", info->file->name(), ' ', complaint...);
  };
  const Type* type = find_type(info->type);
  if (type == nullptr) refuse_types(archive_);

  const bool is_vector = part.columns == 0;
  if (is_vector && type->repack != nullptr) reject("must hold floats, not ", type->name);
  if ((type->number == kInt32) != (part.index_bound > 0))
    reject(part.index_bound > 0 ? "must be I32, not " : "must hold weights, not ", type->name);
  const auto [columns, rows, matrices, stacks] = info->extents;
  const int64_t wanted_columns = is_vector ? part.rows : part.columns * (half ? 2 : 1);
  const int64_t wanted_rows = is_vector ? 1 : int64_t{part.rows} * matrices_each;
  // MLA's up-projections are stacked by head.
  const int64_t found_rows = role == Role::kPerHead ? rows * matrices : rows;
  const bool stacked = expert ? *expert < matrices : matrices == 1 || role == Role::kPerHead;
  if (columns != wanted_columns || found_rows != wanted_rows || !stacked || stacks != 1) {
    throw TensorMismatch("tensor ", quote(name), " in ", info->file->name(), " has the shape ",
                         matrices * stacks, " x ", rows, " x ", columns,
                         ", but the file's keys imply ", wanted_rows, " x ", wanted_columns,
                         expert ? concat(" for expert ", *expert) : "");
  }
  const int64_t first_row = (int64_t{expert.value_or(0)} * matrices_each + matrix) * part.rows;
  auto reader = std::make_unique<Reader>(*info, *type, name, first_row, is_vector ? 1 : columns);
  if (!half) return reader;
  if (part.columns % type->columns != 0) {
    throw TensorMismatch("tensor ", quote(name), " in ", info->file->name(),
                         " joins two matrices inside a block of ", type->name);
  }
  return std::make_unique<HalfReader>(std::move(reader), *half, part.columns);
}

std::unique_ptr<RowReader> Source::open_rows(const Part& part) {
  return open_engram_table(archive_, part);
}

std::vector<const File*> Source::files() const {
  std::vector<const File*> opened;
  for (const File& file : archive_.files()) opened.push_back(&file);
  return opened;
}

std::string Source::fingerprint() const {
  std::string text;
  for (const File& file : archive_.files()) {
    std::error_code ignored;
    text += concat(file.size(), ' ',
                   last_write_time(file.path(), ignored).time_since_epoch().count(), '\n');
  }
  return text;
}

}  // namespace abyssal::gguf
