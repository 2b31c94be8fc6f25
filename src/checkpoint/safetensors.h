#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "core/file.h"

namespace abyssal {

struct TensorEntry {
  std::string dtype;
  std::vector<int64_t> shape;
  int64_t offset = 0;  // From the start of the file.
  int64_t bytes = 0;
};

// A file whose header has been checked: every tensor lies inside it and, if its type is one that we
// read, has the bytes that its shape needs.
class Safetensors {
 public:
  explicit Safetensors(const std::filesystem::path& path, File::Mode mode = File::Mode::kRead);

  const File& file() const { return file_; }
  const std::map<std::string, TensorEntry>& tensors() const { return tensors_; }
  const TensorEntry& tensor(const std::string& name) const;
  std::string metadata(const std::string& key) const;  // Empty if absent.

 private:
  File file_;
  std::map<std::string, TensorEntry> tensors_;
  std::map<std::string, std::string> metadata_;
};

// 0 for a type that we don't read.
int element_bytes(const std::string& dtype);

// Everything before the data, padded so that the data starts on a page. Offsets count from there.
std::string safetensors_header(const std::map<std::string, TensorEntry>& tensors,
                               const std::map<std::string, std::string>& metadata);

}  // namespace abyssal
