#include "checkpoint/gguf/source.h"

#include <algorithm>
#include <map>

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

  void read(int first_row, int rows, float* codes, float* scales) const override {
    if (has_blocks())
      return widen_blocks(type_.format, read_blocks(first_row, rows), codes, scales);
    const std::vector<std::byte> bytes = read_bytes(first_row_ + first_row, rows);
    if (type_.number != kInt32)
      return widen_codes(type_.format, bytes.data(), rows * columns_, codes);
    for (int64_t i = 0; i < rows * columns_; ++i)
      codes[i] = static_cast<float>(load<int32_t>(bytes.data(), i));
  }

  bool has_blocks() const override { return type_.decode != nullptr; }

  std::vector<CodedBlock> read_blocks(int first_row, int rows) const override {
    // Interleaved rows are read whole.
    const int together = type_.rows;
    const int64_t skipped = (first_row_ + first_row) % together;
    const std::vector<std::byte> bytes =
        read_bytes(first_row_ + first_row - skipped, round_up<int64_t>(skipped + rows, together));
    const int64_t row_blocks = columns_ / kBlockColumns;
    std::vector<CodedBlock> blocks(rows * row_blocks);
    for (int64_t r = 0; r < rows; ++r) {
      const int row = static_cast<int>((skipped + r) % together);
      decode_row(&bytes[(skipped + r - row) * row_bytes_], row,
                 std::span(blocks).subspan(r * row_blocks, row_blocks));
    }
    return blocks;
  }

 private:
  void decode_row(const std::byte* rows, int row, std::span<CodedBlock> out) const {
    const int64_t scale_bytes = type_.scale_bytes();
    const std::byte* in = rows + type_.rows * scale_bytes;
    for (size_t at = 0; at < out.size(); at += type_.columns / kBlockColumns) {
      type_.decode({in, row}, &out[at]);
      in += int64_t{type_.rows} * type_.bytes;
      require_finite(out[at]);
    }
    if (scale_bytes == 0) return;
    std::memcpy(&out[0].scale, rows + row * scale_bytes, scale_bytes);
    require_finite(out[0]);
    for (CodedBlock& block : out) block.scale = out[0].scale;
  }

  void require_finite(const CodedBlock& block) const {
    if (!is_finite(type_.format, block))
      fail("tensor ", quote(name_), " in ", file_.name(), " holds NaN or infinity");
  }

  std::vector<std::byte> read_bytes(int64_t first_row, int64_t rows) const {
    std::vector<std::byte> bytes(rows * row_bytes_);
    file_.read(offset_ + first_row * row_bytes_, bytes);
    return bytes;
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

  void read(int first_row, int rows, float* codes, float* scales) const override {
    if (has_blocks())
      return widen_blocks(encoding().format, read_blocks(first_row, rows), codes, scales);
    std::vector<float> both(2 * columns_ * rows);
    whole_->read(first_row, rows, both.data(), nullptr);
    keep_half(both, columns_, codes);
  }

  bool has_blocks() const override { return whole_->has_blocks(); }

  std::vector<CodedBlock> read_blocks(int first_row, int rows) const override {
    const std::vector<CodedBlock> both = whole_->read_blocks(first_row, rows);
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
    if (find_type(info.type) == nullptr && examples.size() < kMostNamed)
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
  const auto [name, expert, matrices_each, matrix, half] = address_of(part.tensor, archive_);
  const TensorInfo* info = archive_.find(name);
  if (info == nullptr) throw TensorMismatch(archive_.name(), " has no tensor ", quote(name));
  const auto reject = [&, &name = name](const auto&... complaint) {
    fail("tensor ", quote(name), " in ", info->file->name(), ' ', complaint...);
  };
  const Type* type = find_type(info->type);
  if (type == nullptr) refuse_types(archive_);

  const bool is_vector = part.columns == 0;
  if (is_vector && type->decode != nullptr) reject("must hold floats, not ", type->name);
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
