#include "checkpoint/gguf/archive.h"

#include <utility>

#include "checkpoint/gguf/naming.h"
#include "checkpoint/gguf/types.h"
#include "checkpoint/json.h"
#include "checkpoint/small_file.h"
#include "core/error.h"

namespace abyssal::gguf {
namespace {

namespace fs = std::filesystem;
using Json = nlohmann::json;

// The largest published files have under a tenth of each.
constexpr int64_t kMaxKeys = 1 << 16;
constexpr int64_t kMaxTensors = 1 << 16;
constexpr int64_t kMaxValues = 1 << 23;  // In all arrays of a header.
constexpr int kMaxShards = 1 << 14;
constexpr int64_t kMaxBytes = int64_t{1} << 50;

// Reads a header from front to back, never past its limit or the file's end.
class Header {
 public:
  explicit Header(const File& file) : file_(file), size_(file.size()) {}

  int64_t position() const { return position_; }
  bool ran_out() const { return ran_out_; }

  std::string_view take(uint64_t count) {
    ran_out_ = count > static_cast<uint64_t>(size_ - position_);
    if (ran_out_) reject("is truncated inside its header");
    const int64_t end = position_ + static_cast<int64_t>(count);
    if (end > kMaxSmallFileBytes)
      reject(concat("has a header over the limit of ", format_bytes(kMaxSmallFileBytes)));
    if (const int64_t held = std::ssize(bytes_); end > held)
      bytes_ += file_.read_text(held, std::min(size_, 2 * end + 4096) - held);
    return std::string_view(bytes_).substr(std::exchange(position_, end), count);
  }

  template <typename T>
  T next() {
    return load<T>(reinterpret_cast<const std::byte*>(take(sizeof(T)).data()));
  }

  std::string text() { return std::string(take(next<uint64_t>())); }

  int64_t count(int64_t most, const char* things) {
    const auto count = next<uint64_t>();
    if (count > static_cast<uint64_t>(most))
      reject(concat("claims too many ", things, ": ", count));
    return static_cast<int64_t>(count);
  }

  Json value() {
    constexpr uint32_t kArray = 9;
    auto type = next<uint32_t>();
    if (type != kArray) return scalar(type);
    type = next<uint32_t>();
    const int64_t length = count(values_left_, "array elements");
    values_left_ -= length;
    Json values = Json::array();
    for (int64_t i = 0; i < length; ++i) values.push_back(scalar(type));
    return values;
  }

  [[noreturn]] void reject(const std::string& complaint) const {
    fail(file_.name(), ' ', complaint);
  }

 private:
  Json scalar(uint32_t type) {
    // clang-format off
    switch (type) {
      case 0: return next<uint8_t>();
      case 1: return next<int8_t>();
      case 2: return next<uint16_t>();
      case 3: return next<int16_t>();
      case 4: return next<uint32_t>();
      case 5: return next<int32_t>();
      case 6: return next<float>();
      case 7: return next<uint8_t>() != 0;
      case 8: return text();
      case 10: return next<uint64_t>();
      case 11: return next<int64_t>();
      case 12: return next<double>();
      default: reject(concat("has nested arrays, or a value of an unknown type: ", type));
    }
    // clang-format on
  }

  const File& file_;
  int64_t size_;
  std::string bytes_;
  int64_t position_ = 0;
  bool ran_out_ = false;
  int64_t values_left_ = kMaxValues;
};

TensorInfo read_info(Header& header, const std::string& name) {
  TensorInfo info;
  const auto rank = header.next<uint32_t>();
  if (rank > info.extents.size())
    header.reject(concat("gives ", quote(name), ' ', rank, " dimensions"));
  int64_t elements = 1;
  for (uint32_t i = 0; i < rank; ++i) {
    info.extents[i] = header.count(kMaxBytes / std::max<int64_t>(elements, 1), "tensor elements");
    elements *= std::max<int64_t>(info.extents[i], 1);
  }
  info.type = header.next<uint32_t>();
  info.offset = header.count(kMaxBytes, "bytes before a tensor");
  return info;
}

int64_t bytes_of(const TensorInfo& info, const std::string& name) {
  const auto [columns, rows, matrices, stacks] = info.extents;
  if (info.type == kInt8) return columns * rows * matrices * stacks;
  const Type* type = find_type(info.type);
  if (type == nullptr) return 0;
  if (columns % type->columns != 0) {
    fail("tensor ", quote(name), " in ", info.file->name(), " has rows of ", columns,
         ", which are not whole blocks of ", type->name);
  }
  require(rows % type->rows == 0, "tensor ", quote(name), " in ", info.file->name(), " has ", rows,
          " rows, but ", type->name, " interleaves ", type->rows, " at a time");
  return type->row_bytes(columns) * rows * matrices * stacks;
}

}  // namespace

Archive::Archive(const fs::path& first_shard) : keys_(add_shard(first_shard)) {
  const Fields first(keys_, name());
  const int shards = first.integer("split.count", 0, kMaxShards, 1);
  require(shards <= 1 || is_shard_name(first_shard), name(), " is one of ", shards,
          " shards, whose names must end as in -00001-of-00009.gguf");
  first.integer("split.no", 0, 0, 0);
  for (int index = 1; index < shards; ++index) {
    const Json keys = add_shard(sibling(first_shard, index + 1));
    const Fields shard(keys, files_.back().name());
    shard.integer("split.no", index, index);
    shard.integer("split.count", shards, shards);
  }
}

Json Archive::add_shard(const fs::path& path) {
  const File& file = is_part_name(path)
                         ? files_.emplace_back(siblings(path))
                         : files_.emplace_back(path, File::shard_mode(files_.size()));
  refuse_lfs_pointer(file);
  Header header(file);
  if (header.take(kMagic.size()) != kMagic) header.reject("is not a GGUF file");
  const auto version = header.next<uint32_t>();
  if (version > 0xFFFF) header.reject("is a big-endian GGUF file, which is not supported");
  if (version != 2 && version != 3)
    header.reject(concat("is GGUF version ", version, ", but only 2 and 3 are read"));
  const int64_t tensors = header.count(kMaxTensors - std::ssize(tensors_), "tensors");

  Json keys = Json::object();
  for (int64_t left = header.count(kMaxKeys, "keys"); left > 0; --left) {
    const std::string key = header.text();
    if (keys.contains(key)) header.reject(concat("has the key ", quote(key), " twice"));
    keys[key] = header.value();
  }
  std::vector<decltype(tensors_)::iterator> added;
  while (std::ssize(added) < tensors) {
    const std::string name = header.text();
    const auto [entry, is_new] = tensors_.emplace(name, read_info(header, name));
    if (!is_new) header.reject(concat("repeats the tensor ", quote(name)));
    added.push_back(entry);
  }

  const int alignment = Fields(keys, file.name()).integer("general.alignment", 1, 1 << 30, 32);
  int64_t end = 0;
  for (const auto& entry : added) {
    auto& [name, info] = *entry;
    info.file = &file;
    info.offset += round_up(header.position(), alignment);
    end = std::max(end, info.offset + bytes_of(info, name));
  }
  require(end <= file.size(), file.name(), " is truncated: it has ", file.size(), " bytes of ", end,
          is_part_name(path) ? ", with all its parts" : "");
  return keys;
}

const TensorInfo* Archive::find(const std::string& tensor) const {
  const auto found = tensors_.find(tensor);
  return found == tensors_.end() ? nullptr : &found->second;
}

bool Archive::has_under(const std::string& start) const {
  const auto next = tensors_.lower_bound(start);
  return next != tensors_.end() && next->first.starts_with(start);
}

bool ends_inside_header(const fs::path& path) {
  const File file(path);
  Header header(file);
  try {
    if (header.take(kMagic.size()) != kMagic) return false;
    header.next<uint32_t>();
    const int64_t tensors = header.count(kMaxTensors, "tensors");
    for (int64_t left = header.count(kMaxKeys, "keys"); left > 0; --left) {
      header.text();
      header.value();
    }
    for (int64_t left = tensors; left > 0; --left) read_info(header, header.text());
  } catch (const Error&) {
    // Any other fault is for Archive to report.
  }
  return header.ran_out();
}

}  // namespace abyssal::gguf
