// The GGUF container: a header of keys and tensors, in one file or in numbered shards.
#pragma once

#include <deque>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>

#include "core/file.h"

namespace abyssal::gguf {

constexpr std::string_view kMagic = "GGUF";

struct TensorInfo {
  const File* file = nullptr;
  uint32_t type = 0;
  std::array<int64_t, 4> extents = {1, 1, 1, 1};  // Columns first.
  int64_t offset = 0;                             // From the start of the file.
};

// Every tensor of a type that we read has been found to lie inside its file.
class Archive {
 public:
  explicit Archive(const std::filesystem::path& first_shard);

  std::string name() const { return files_.front().name(); }
  const std::deque<File>& files() const { return files_; }
  const nlohmann::json& keys() const { return keys_; }  // Flat: dots are part of the names.
  const std::map<std::string, TensorInfo>& tensors() const { return tensors_; }
  const TensorInfo* find(const std::string& tensor) const;
  bool has_under(const std::string& start) const;  // Whether any tensor's name starts so.

 private:
  nlohmann::json add_shard(const std::filesystem::path& path);

  std::deque<File> files_;
  std::map<std::string, TensorInfo> tensors_;
  nlohmann::json keys_;
};

// For a download of only the start of a file: whether more of it is needed.
bool ends_inside_header(const std::filesystem::path& path);

}  // namespace abyssal::gguf
