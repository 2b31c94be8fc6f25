#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "checkpoint/json.h"
#include "checkpoint/mismatch.h"
#include "checkpoint/quantization_scheme.h"
#include "checkpoint/small_file.h"
#include "checkpoint/stored_tensor.h"
#include "core/error.h"
#include "core/numbers.h"

namespace abyssal {
namespace {

namespace fs = std::filesystem;

// Judged by the name alone: a download cache is made of symbolic links that lead elsewhere.
bool stays_inside(const std::string& name) {
  const fs::path path(name);
  return !name.empty() && name.find('\0') == name.npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

}  // namespace

Checkpoint::Checkpoint(fs::path folder, StorageConfig storage)
    : folder_(std::move(folder)), storage_(std::move(storage)) {
  const std::string single = "model.safetensors";
  const fs::path index = folder_ / (single + ".index.json");
  if (is_present(folder_ / single)) {
    const Safetensors& shard = shard_named(single);
    listing_ = shard.file().name();
    std::string names;
    for (const auto& [tensor, entry] : shard.tensors()) {
      shard_of_[tensor] = single;
      names += '"' + tensor + '"';
    }
    refuse_marked_tensors(names, listing_);
  } else {
    require(is_present(index), quote(folder_.string()), " has neither ", single, " nor ",
            index.filename().string(), ", nor a GGUF file; weights in other formats are not read");
    read_index(index);
  }
}

void Checkpoint::read_index(const fs::path& path) {
  const File file(path);
  listing_ = file.name();
  const nlohmann::json index = parse_json_object(read_small_file(file), listing_);
  const Fields map = Fields(index, listing_).object("weight_map");
  for (const auto& [tensor, value] : map.json().items()) {
    const std::string& shard = shard_of_[tensor] = map.text(tensor);
    if (!stays_inside(shard)) map.reject(tensor, "a shard may not lie outside the model's folder");
  }
}

const Safetensors& Checkpoint::shard_named(const std::string& name) {
  return shards_.try_emplace(name, folder_ / name, File::shard_mode(shards_.size())).first->second;
}

const Safetensors& Checkpoint::shard_with(const std::string& tensor) {
  const auto found = shard_of_.find(tensor);
  if (found == shard_of_.end()) throw TensorMismatch(listing_, " has no tensor ", quote(tensor));
  return shard_named(found->second);
}

std::unique_ptr<TensorReader> Checkpoint::open(const Part& part, Role /*role*/) {
  const std::string name = storage_.tensor_prefix + part.tensor;
  const auto stored = [&](const std::string& suffix, const std::vector<int64_t>& shape) {
    return StoredTensor(shard_with(name + suffix), name + suffix, shape);
  };
  const auto undeclared = [&](const char* format) {
    fail("tensor ", quote(name), " is stored as ", format,
         ", but config.json has no quantization_config for that");
  };
  const int rows = part.rows;
  const int columns = part.columns;
  if (columns == 0) return read_floats(stored("", {rows}));

  if (shard_of_.contains(name + "_packed")) {
    const int group = storage_.int4_group;
    if (group == 0) undeclared("packed integers");
    return read_int4(stored("_packed", {rows, ceil_div(columns, 8)}),
                     stored("_scale", {rows, ceil_div(columns, group)}), columns, group);
  }
  if (shard_with(name).tensor(name).dtype == "F8_E4M3") {
    const Encoding encoding{WeightFormat::kFp8, storage_.fp8_block_rows,
                            storage_.fp8_block_columns};
    if (encoding.block_rows == 0) undeclared("FP8");
    return read_fp8(stored("", {rows, columns}),
                    stored(storage_.fp8_scale_ending, {ceil_div(rows, encoding.block_rows),
                                                       ceil_div(columns, encoding.block_columns)}),
                    encoding);
  }
  return read_floats(stored("", {rows, columns}));
}

std::string Checkpoint::fingerprint() const {
  std::string text;
  for (const auto& [name, shard] : shards_) {
    std::error_code ignored;
    text +=
        concat(name, ' ', shard.file().size(), ' ',
               fs::last_write_time(shard.file().path(), ignored).time_since_epoch().count(), '\n');
  }
  return text;
}

}  // namespace abyssal
