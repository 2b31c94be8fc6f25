#include "core/file.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>
#include <utility>

#include "core/error.h"

namespace abyssal {

bool is_present(const std::filesystem::path& path) {
  std::error_code ignored;
  return exists(symlink_status(path, ignored));
}

File::File(std::filesystem::path path, Mode mode)
    : path_(std::move(path)),
      // O_NONBLOCK keeps a pipe in a file's place from hanging the open.
      descriptor_(open(path_.c_str(),
                       O_CLOEXEC | O_NONBLOCK | (mode == Mode::kRead ? O_RDONLY : O_RDWR | O_CREAT),
                       0666)) {
  if (descriptor_ < 0) fail_to("open", errno);
  struct stat status {};
  if (fstat(descriptor_, &status) != 0 || !S_ISREG(status.st_mode)) {
    close(descriptor_);
    fail(name(), " is not a regular file");
  }
}

File::~File() { close(descriptor_); }

std::string File::name() const { return quote(path_.string()); }

int64_t File::size() const {
  struct stat status {};
  if (fstat(descriptor_, &status) != 0) fail_to("read", errno);
  return status.st_size;
}

void File::read(int64_t offset, std::span<std::byte> out) const {
  while (!out.empty()) {
    const ssize_t count = pread(descriptor_, out.data(), out.size(), offset);
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) fail_to("read", errno);
    if (count == 0) fail(name(), " is truncated");
    out = out.subspan(count);
    offset += count;
  }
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
