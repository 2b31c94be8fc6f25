#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

namespace abyssal {

// True for a broken symbolic link too, so that opening it can say what is wrong.
bool is_present(const std::filesystem::path& path);

// An open regular file. Every failure is an Error that names it. Threads may read at once.
class File {
 public:
  enum class Mode {
    kRead,
    kReopen,  // Opens the file anew for each read, and has no descriptor in between.
    kUpdate,  // Creates the file, and keeps what it holds.
  };

  // Times are in nanoseconds.
  struct Stamp {
    int64_t size = 0;
    int64_t write_time = 0;
    int64_t status_time = 0;  // A rename moves it too, but unlike the other it can't be put back.
  };

  // For the shard of that index. A model may have more than a process may keep open.
  static Mode shard_mode(size_t index) { return index < 128 ? Mode::kRead : Mode::kReopen; }

  explicit File(std::filesystem::path path, Mode mode = Mode::kRead);
  // Their bytes end to end, in the mode kReopen and under the name of the first.
  explicit File(const std::vector<std::filesystem::path>& parts);
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File();

  const std::filesystem::path& path() const { return path_; }
  std::string name() const;  // Quoted, for messages.
  int descriptor() const { return descriptor_; }
  int64_t size() const;

  // These are about the file that was opened, whatever has its name now. Not for kReopen.
  const Stamp& when_opened() const { return when_opened_; }
  Stamp stamp() const;
  bool has_changed() const;  // By its size and its time of writing.
  void require_unchanged() const;

  // Tells other readers, in any process and until the file is closed, that so much of it is mapped.
  void announce_mapped(int64_t bytes) const;
  int64_t mapped_by_another() const;

  void read(int64_t offset, std::span<std::byte> out) const;
  std::string read_text(int64_t offset, int64_t bytes) const;

  void write(int64_t offset, std::span<const std::byte> bytes);
  void truncate(int64_t bytes);
  void reserve(int64_t bytes);  // Claims the disk space now, so that no later write can lack it.
  void sync();
  bool try_lock();  // Against other writers, until the file is closed.

 private:
  struct Part {
    std::filesystem::path path;
    int64_t size;
    uint64_t inode;
  };

  void add_part(const std::filesystem::path& path);
  void read_parts(int64_t offset, std::span<std::byte> out) const;
  Part describe() const;
  [[noreturn]] void fail_to(const char* verb, int error) const;

  std::filesystem::path path_;
  int descriptor_ = -1;
  Stamp when_opened_;
  std::vector<Part> parts_;  // In place of the descriptor.
};

}  // namespace abyssal
