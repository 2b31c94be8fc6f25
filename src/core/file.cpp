#include "core/file.h"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/numbers.h"

namespace abyssal {
namespace {

File::Stamp stamp_of(const struct stat& status) {
  // It may wrap around, which keeps times apart all the same.
  const auto nanoseconds = [](const timespec& time) {
    return static_cast<int64_t>(static_cast<uint64_t>(time.tv_sec) * 1'000'000'000 + time.tv_nsec);
  };
  const uint64_t naming = (uint64_t{status.st_uid} << 32 | status.st_gid) * 0x9E3779B97F4A7C15 +
                          (uint64_t{status.st_nlink} << 32 | status.st_mode << 1);
  return {status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim), naming & ~1UL};
}

}  // namespace

bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

File::File(std::filesystem::path path, Mode mode) : path_(std::move(path)) {
  if (mode == Mode::kReopen) {
    add_part(path_);
    return;
  }
  std::error_code ignored;
  absolute_ = absolute(path_, ignored);
  // O_NONBLOCK keeps a pipe in a file's place from hanging the open.
  const int access = mode == Mode::kRead ? O_RDONLY : O_RDWR | O_CREAT;
  descriptor_ = open(path_.c_str(), O_CLOEXEC | O_NONBLOCK | access, 0666);
  if (descriptor_ < 0) fail_to("open", errno);
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail(name(), " is not a regular file");
  }
  seen_ = when_opened_ = stamp_of(status);
}

File::File(const std::vector<std::filesystem::path>& parts) : path_(parts.at(0)) {
  for (const std::filesystem::path& part : parts) add_part(part);
}

File::~File() {
  if (descriptor_ >= 0) close(descriptor_);
  if (direct_descriptor_ >= 0) close(direct_descriptor_);
}

void File::add_part(const std::filesystem::path& path) { parts_.push_back(File(path).describe()); }

File::Part File::describe() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail_to("read", errno);
  return {absolute_, status.st_size, status.st_ino, stamp_of(status)};
}

std::string File::name() const { return quote(path_.string()); }

int64_t File::size() const {
  if (parts_.empty()) return describe().size;
  int64_t bytes = 0;
  for (const Part& part : parts_) bytes += part.size;
  return bytes;
}

std::string File::identity() const {
  const auto text_of = [](uint64_t inode, const Stamp& stamp) {
    return concat(inode, ' ', stamp.size, ' ', stamp.write_time, ' ', stamp.status_time, ' ');
  };
  if (parts_.empty()) return text_of(describe().inode, when_opened_);
  const std::lock_guard lock(mutex_);
  std::string text;
  for (const Part& part : parts_) text += text_of(part.inode, part.seen);
  return text;
}

// Over NFS it fails once another machine has deleted the file, which changes no byte.
File::Stamp File::stamp() const {
  struct stat status {};
  return fstat(descriptor_, &status) == 0 ? stamp_of(status) : when_opened_;
}

bool File::has_changed() const {
  const Stamp now = stamp();
  return now.size != when_opened_.size || now.write_time != when_opened_.write_time;
}

void File::require_unchanged() const {
  if (has_changed()) fail_as_changed();
}

void File::require_unwritten() const {
  if (parts_.empty()) compare_with(seen_);  // Parts are checked as they are read.
}

bool File::is_named() const {
  struct stat status {};
  return stat(absolute_.c_str(), &status) == 0 && status.st_ino == describe().inode;
}

// A status time that has moved is put down to a write, unless something else explains it.
void File::compare_with(Stamp& seen) const {
  const std::lock_guard lock(mutex_);
  Stamp now = stamp();
  if (now.size != seen.size || now.write_time != seen.write_time) fail_as_changed();
  if (now.status_time == seen.status_time) return;
  now.naming |= is_named() ? 0 : 1;
  if (now.naming == seen.naming) fail_as_changed();
  seen = now;
}

void File::fail_as_changed() const {
  throw FileChanged(concat(name(), " was changed while it was in use: load the model again"));
}

// By an advisory lock of that length, which holds up no reader and no ordinary writer. A file
// system without locks tells nobody. Nor does NFS, where a lock drops the file's cached pages.
void File::announce_mapped(int64_t bytes) const {
  struct statfs system {};
  if (fstatfs(descriptor_, &system) != 0 || system.f_type == NFS_SUPER_MAGIC) return;
  struct flock lock {};
  lock.l_type = F_RDLCK;
  lock.l_len = bytes;
  if (bytes > 0) fcntl(descriptor_, F_OFD_SETLK, &lock);
}

int64_t File::mapped_by_another() const {
  struct flock lock {};
  lock.l_type = F_WRLCK;
  return fcntl(descriptor_, F_OFD_GETLK, &lock) == 0 && lock.l_type == F_RDLCK ? lock.l_len : 0;
}

bool File::is_mostly_cached() const {
  constexpr int kSamples = 64;
  const int64_t page = sysconf(_SC_PAGESIZE);
  int cached = 0;
  for (int i = 0; i < kSamples; ++i) {
    const int64_t offset = when_opened_.size / kSamples * i / page * page;
    void* mapped = mmap(nullptr, page, PROT_READ, MAP_SHARED, descriptor_, offset);
    if (mapped == MAP_FAILED) continue;
    unsigned char state = 0;
    if (mincore(mapped, page, &state) == 0) cached += state & 1;
    munmap(mapped, page);
  }
  return cached > kSamples / 2;
}

// Calls read(file, offset in it, bytes before it, bytes) for each part that the range meets.
template <typename Read>
void File::for_each_part(int64_t offset, int64_t bytes, const Read& read) const {
  int64_t done = 0;
  for (const Part& part : parts_) {
    if (const int64_t count = std::min(part.size - offset, bytes - done); count > 0) {
      const File file(part.path);
      if (file.describe().inode != part.inode) file.fail_as_changed();
      const auto compare = [&] {
        const std::lock_guard lock(mutex_);
        file.compare_with(part.seen);
      };
      compare();
      read(file, offset, done, count);
      compare();
      done += count;
    }
    offset = std::max<int64_t>(offset - part.size, 0);
  }
  if (done < bytes) fail(name(), " is truncated");
}

void File::expect(int64_t offset, int64_t bytes) const {
  if (parts_.empty()) posix_fadvise(descriptor_, offset, bytes, POSIX_FADV_WILLNEED);
}

void File::read(int64_t offset, std::span<std::byte> out) const {
  if (!parts_.empty()) {
    return for_each_part(offset, std::ssize(out),
                         [&](const File& part, int64_t at, int64_t done, int64_t count) {
                           part.read(at, out.subspan(done, count));
                         });
  }
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("read", errno);
    if (count == 0 && size() < when_opened_.size)
      throw FileChanged(concat(name(), " was truncated while it was in use: load the model again"));
    if (count == 0) fail(name(), " is truncated");
    out = out.subspan(count);
    offset += count;
  }
}

// Or -1, if the file system has no direct reads or the name now leads to another file.
int File::direct_descriptor() const {
  std::call_once(direct_is_tried_, [&] {
    direct_descriptor_ = open(absolute_.c_str(), O_CLOEXEC | O_NONBLOCK | O_RDONLY | O_DIRECT);
    struct stat direct {};
    struct stat plain {};
    refuses_direct_ = direct_descriptor_ < 0 || fstat(direct_descriptor_, &direct) != 0 ||
                      fstat(descriptor_, &plain) != 0 || direct.st_ino != plain.st_ino ||
                      direct.st_dev != plain.st_dev;
  });
  return refuses_direct_ ? -1 : direct_descriptor_;
}

const std::byte* File::read_directly(int64_t offset, int64_t bytes, std::byte* room) const {
  if (!parts_.empty()) {
    const std::byte* start = room;
    for_each_part(offset, bytes, [&](const File& part, int64_t at, int64_t done, int64_t count) {
      if (count < bytes) return part.read(at, std::span(room + done, count));
      start = part.read_directly(at, count, room);
    });
    return start;
  }
  const int64_t before = offset % kDiskBlockBytes;
  ssize_t count = 0;
  if (const int direct = direct_descriptor(); direct >= 0) {
    count = pread(direct, room, round_up(before + bytes, kDiskBlockBytes), offset - before);
    if (count < 0 && errno == EINVAL) refuses_direct_ = true;  // Some open it, and then refuse.
    if (count < 0 && errno != EINVAL && errno != EINTR) fail_to("read", errno);
  }
  if (count < before + bytes) read(offset, std::span(room + before, bytes));
  return room + before;
}

std::string File::read_text(int64_t offset, int64_t bytes) const {
  std::string text(bytes, '\0');
  read(offset, std::as_writable_bytes(std::span(text)));
  return text;
}

void File::write(int64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(descriptor_, bytes.data(), bytes.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("write", errno);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void File::truncate(int64_t bytes) {
  if (ftruncate(descriptor_, bytes) != 0) fail_to("write", errno);
}

void File::reserve(int64_t bytes) {
  int error = EINTR;
  while (error == EINTR) error = posix_fallocate(descriptor_, 0, bytes);
  if (error != 0) fail_to(concat("reserve ", format_bytes(bytes), " for").c_str(), error);
}

void File::sync() {
  if (fdatasync(descriptor_) != 0) fail_to("write", errno);
}

// A file system without locks, as on some clusters, is let through.
bool File::try_lock() { return flock(descriptor_, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK; }

void File::fail_to(const char* verb, int error) const {
  fail("cannot ", verb, ' ', name(), ": ", std::generic_category().message(error));
}

}  // namespace abyssal
