#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>

namespace abyssal {

// True for a broken symbolic link too, so that opening it can say what is wrong.
bool is_present(const std::filesystem::path& path);

// An open regular file. Every failure is an Error that names it. Threads may read at once.
class File {
 public:
  enum class Mode { kRead, kUpdate };  // kUpdate creates the file, and keeps what it holds.

  explicit File(std::filesystem::path path, Mode mode = Mode::kRead);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  std::string name() const;  // Quoted, for messages.
  int descriptor() const { return descriptor_; }
  int64_t size() const;

  void read(int64_t offset, std::span<std::byte> out) const;
  std::string read_text(int64_t offset, int64_t bytes) const;

  void write(int64_t offset, std::span<const std::byte> bytes);
  void truncate(int64_t bytes);
  void reserve(int64_t bytes);  // Claims the disk space now, so that no later write can lack it.
  void sync();
  bool try_lock();  // Against other writers, until the file is closed.

 private:
  [[noreturn]] void fail_to(const char* verb, int error) const;

  std::filesystem::path path_;
  int descriptor_;
};

}  // namespace abyssal
