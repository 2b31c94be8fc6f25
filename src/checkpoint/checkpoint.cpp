#include "checkpoint/checkpoint.h"

#include <algorithm>

#include "checkpoint/json.h"
#include "checkpoint/mismatch.h"
#include "checkpoint/quantization_scheme.h"
#include "checkpoint/small_file.h"
#include "checkpoint/stored_tensor.h"
#include "core/checksum.h"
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

// transformers' save_pretrained undoes only some of the renaming that it did to V4's tensors.
std::string as_transformers_saves(std::string name) {
  for (const auto& [published, saved] :
       {std::pair<std::string_view, std::string_view>{"embed.", "embed_tokens."},
        {"hc_head_", "hc_head.hc_"},
        {"attn.kv_norm.", "attn.norm."}}) {
    if (const size_t at = name.find(published); at != name.npos)
      name.replace(at, published.size(), saved);
  }
  return "model." + name;
}

}  // namespace

Checkpoint::Checkpoint(fs::path folder, StorageConfig storage, std::vector<int32_t> token_classes)
    : folder_(std::move(folder)),
      storage_(std::move(storage)),
      token_classes_(std::move(token_classes)) {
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

std::string Checkpoint::name_on_disk(const Part& part) const {
  std::string published = storage_.tensor_prefix + part.tensor;
  if (shard_of_.contains(published)) return published;
  const std::string saved = as_transformers_saves(published);
  return shard_of_.contains(saved) ? saved : published;
}

// V4 has STEM.scale beside STEM.weight. The others add an ending to the whole name.
std::string Checkpoint::scales_of(const std::string& name) const {
  std::string sibling = name.substr(0, name.rfind('.')) + ".scale";
  std::string longer = name + storage_.fp8_scale_ending;
  if (shard_of_.contains(sibling)) return sibling;
  if (shard_of_.contains(longer)) return longer;
  throw TensorMismatch(listing_, " has no scales for ", quote(name), ": neither ", quote(longer),
                       " nor ", quote(sibling));
}

std::unique_ptr<TensorReader> Checkpoint::open(const Part& part, Role /*role*/) {
  if (part.tensor == kTokenClasses)
    return read_given({token_classes_.begin(), token_classes_.end()}, 1);
  const std::string name = name_on_disk(part);
  const auto stored = [&](const std::string& tensor, const std::vector<int64_t>& shape) {
    return StoredTensor(shard_with(tensor), tensor, shape);
  };
  const auto undeclared = [&](const char* format) {
    fail("tensor ", quote(name), " is stored as ", format,
         ", but config.json has no quantization_config for that");
  };
  const int rows = part.rows;
  const int columns = part.columns;
  if (columns == 0) return read_floats(stored(name, {rows}));
  if (part.index_bound > 0) return read_indices(stored(name, {rows, columns}));

  if (shard_of_.contains(name + "_packed")) {
    const int group = storage_.int4_group;
    if (group == 0) undeclared("packed integers");
    return read_int4(stored(name + "_packed", {rows, ceil_div(columns, 8)}),
                     stored(name + "_scale", {rows, ceil_div(columns, group)}), columns, group);
  }
  const TensorEntry& entry = shard_with(name).tensor(name);
  if (entry.dtype == "F8_E4M3") {
    const Encoding encoding{WeightFormat::kFp8, storage_.fp8_block_rows,
                            storage_.fp8_block_columns};
    if (encoding.block_rows == 0) undeclared("FP8");
    return read_fp8(stored(name, {rows, columns}),
                    stored(scales_of(name), {ceil_div(rows, encoding.block_rows),
                                             ceil_div(columns, encoding.block_columns)}),
                    encoding);
  }
  // With a whole byte for each column it would be INT8, which is refused below.
  if (entry.dtype == "I8" && entry.shape != std::vector<int64_t>{rows, columns}) {
    require(columns % kBlockColumns == 0, "tensor ", quote(name), " is stored as FP4, but has ",
            columns, " columns, which are not whole blocks of 32");
    return read_fp4(stored(name, {rows, columns / 2}),
                    stored(scales_of(name), {rows, columns / kBlockColumns}));
  }
  return read_floats(stored(name, {rows, columns}));
}

std::unique_ptr<RowReader> Checkpoint::open_rows(const Part& part) {
  const std::string name = name_on_disk(part);
  const StoredTensor values(shard_with(name), name, {part.rows, part.columns});
  const std::optional<RowType> type = RowType::named(values.dtype(), part.columns);
  if (!type || element_bytes(values.dtype()) == 0)
    values.reject(concat("has the unsupported type ", quote(values.dtype())));
  if (type->name() != RowType::kFp8) return read_rows(*type, {values.pieces()});

  const std::string sibling = scales_of(name);
  const StoredTensor scales(shard_with(sibling), sibling,
                            {part.rows, ceil_div(part.columns, kBlockColumns)});
  if (scales.dtype() != "F8_E8M0")
    scales.reject(concat("must be F8_E8M0, not ", quote(scales.dtype())));
  return read_rows(*type, {values.pieces(), scales.pieces()});
}

std::vector<const File*> Checkpoint::files() const {
  std::vector<const File*> opened;
  opened.reserve(shards_.size());
  for (const auto& [name, shard] : shards_) opened.push_back(&shard.file());
  return opened;
}

std::string Checkpoint::fingerprint() const {
  std::string text;
  if (!token_classes_.empty())
    text = concat(checksum(std::as_bytes(std::span(token_classes_))), '\n');
  for (const auto& [name, shard] : shards_) {
    std::error_code ignored;
    text +=
        concat(name, ' ', shard.file().size(), ' ',
               fs::last_write_time(shard.file().path(), ignored).time_since_epoch().count(), '\n');
  }
  return text;
}

}  // namespace abyssal
