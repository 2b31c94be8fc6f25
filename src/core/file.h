#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "abyssal/error.h"

namespace abyssal {

constexpr int64_t kDiskBlockBytes = 4096;  // What direct reads are aligned to.

// The file no longer holds what it did when it was opened, so trying again can't help.
class FileChanged : public Error {
 public:
  using Error::Error;
};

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
    uint64_t naming = 0;      // Its links, mode and owner, which move that time without a write.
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
  // Its inode, size and times when it was opened. No other file has the same, nor this one after a
  // write.
  std::string identity() const;

  // These are about the file that was opened, whatever has its name now. Not for kReopen.
  const Stamp& when_opened() const { return when_opened_; }
  Stamp stamp() const;
  bool has_changed() const;  // By its size and its time of writing.
  void require_unchanged() const;
  // For a file whose contents can't be checked. This sees a write whose time was put back too.
  void require_unwritten() const;

  // Tells other readers, in any process and until the file is closed, that so much of it is mapped.
  void announce_mapped(int64_t bytes) const;
  int64_t mapped_by_another() const;

  // By a sample of its pages. Linux says yes of any file that this user could not write to.
  bool is_mostly_cached() const;

  // Has the system start on a range that is about to be read. A hint, which kReopen ignores.
  void expect(int64_t offset, int64_t bytes) const;
  void read(int64_t offset, std::span<std::byte> out) const;
  std::string read_text(int64_t offset, int64_t bytes) const;
  // Goes past the page cache, where the file system can. `room` starts on a disk block, and has two
  // more than the bytes need. Returns where in it they begin.
  const std::byte* read_directly(int64_t offset, int64_t bytes, std::byte* room) const;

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
    mutable Stamp seen;  // When it was last found unwritten.
  };

  void add_part(const std::filesystem::path& path);
  template <typename Read>
  void for_each_part(int64_t offset, int64_t bytes, const Read& read) const;
  int direct_descriptor() const;
  Part describe() const;
  bool is_named() const;
  void compare_with(Stamp& seen) const;
  [[noreturn]] void fail_as_changed() const;
  [[noreturn]] void fail_to(const char* verb, int error) const;

  std::filesystem::path path_;
  std::filesystem::path absolute_;  // For opening it again, when the working folder may be another.
  int descriptor_ = -1;
  Stamp when_opened_;
  std::vector<Part> parts_;   // In place of the descriptor.
  mutable std::mutex mutex_;  // For this stamp, and those of the parts.
  mutable Stamp seen_;
  mutable std::once_flag direct_is_tried_;
  mutable int direct_descriptor_ = -1;
  mutable std::atomic<bool> refuses_direct_ = false;
};

}  // namespace abyssal
