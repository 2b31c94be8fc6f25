#include "checkpoint/gguf/engram_tensors.h"

#include "checkpoint/gguf/tensor_names.h"
#include "checkpoint/gguf/types.h"
#include "checkpoint/gguf/v41_layout.h"
#include "checkpoint/json.h"
#include "checkpoint/mismatch.h"

namespace abyssal::gguf {
namespace {

// The offset of the layer's first hash, which parse_config() has checked.
int64_t first_joined_row(const Archive& archive, const Part& part) {
  const Fields keys(archive.keys(), archive.name());
  const V41Layout& layout = v41_layout(archive);
  const std::vector<int64_t> layers = keys.integers(layout.layers, 0, INT32_MAX);
  const std::vector<int64_t> offsets = keys.integers(layout.offsets, 0, INT32_MAX);
  for (size_t table = 0; table < layers.size(); ++table) {
    if (part.tensor.starts_with(concat("layers.", layers[table], '.')))
      return offsets.at(table * offsets.size() / layers.size());
  }
  throw TensorMismatch(archive.name(), " has no rows for ", quote(part.tensor));
}

}  // namespace

std::optional<std::vector<float>> implied_engram_values(const Archive& archive, const Part& part) {
  if (part.tensor == kTokenClasses) {
    const Fields keys(archive.keys(), archive.name());
    const std::vector<int64_t> classes = keys.integers(kTokenMapKey, 0, part.index_bound - 1);
    if (std::ssize(classes) != part.rows)
      keys.reject(kTokenMapKey, concat("must have a class for each of ", part.rows, " tokens"));
    return std::vector<float>(classes.begin(), classes.end());
  }
  if (part.tensor.ends_with(".engram.k_weight") && v41_layout(archive).key_norm.empty())
    return std::vector<float>(int64_t{part.rows} * part.columns, 1);
  return std::nullopt;
}

bool is_fp8_table(const Archive& archive, const std::string& tensor) {
  return is_v41_of_ds4(archive) && archive.find(tensor)->type == kInt8 &&
         tensor.ends_with(concat('.', v41_layout(archive).table, ".weight"));
}

std::unique_ptr<RowReader> open_engram_table(const Archive& archive, const Part& part) {
  const std::string name = address_of(part.tensor, archive).tensor;
  const TensorInfo* info = archive.find(name);
  if (info == nullptr) throw TensorMismatch(archive.name(), " has no tensor ", quote(name));
  const std::string subject = concat("tensor ", quote(name), " in ", info->file->name());

  const bool is_fp8 = is_fp8_table(archive, name);
  const Type* stored = find_type(info->type);
  std::optional<RowType> type;
  if (is_fp8 || stored != nullptr)
    type = RowType::named(is_fp8 ? RowType::kFp8 : stored->name, part.columns);
  if (!type) {
    throw TensorMismatch(subject, " is of type ", type_name(info->type), ", in which rows of ",
                         part.columns, " can't be looked up");
  }
  const int64_t first = v41_layout(archive).table.empty() ? first_joined_row(archive, part) : 0;
  const int width = is_fp8 ? type->bytes() : part.columns;
  const auto [columns, rows, matrices, stacks] = info->extents;
  if (columns != width || rows < first + part.rows || matrices * stacks != 1) {
    throw TensorMismatch(subject, " has the shape ", matrices * stacks, " x ", rows, " x ", columns,
                         ", but the file's keys imply at least ", first + part.rows, " rows of ",
                         width);
  }
  return read_rows(*type, {{info->file, info->offset + first * type->bytes(), type->bytes()}});
}

}  // namespace abyssal::gguf
