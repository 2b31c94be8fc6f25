#pragma once

#include <cstdlib>
#include <filesystem>

#include "core/error.h"

namespace abyssal::bench {

class TemporaryFolder {
 public:
  TemporaryFolder() {
    std::string name = std::filesystem::temp_directory_path() / "abyssal-XXXXXX";
    require(mkdtemp(name.data()) != nullptr, "cannot make the folder ", quote(name));
    path_ = name;
  }
  TemporaryFolder(TemporaryFolder&&) = delete;
  ~TemporaryFolder() { std::filesystem::remove_all(path_); }

  const std::filesystem::path& path() const { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace abyssal::bench
