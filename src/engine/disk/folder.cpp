#include "engine/disk/folder.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <thread>

#include "core/checksum.h"
#include "core/error.h"

namespace abyssal::disk {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kNanoseconds = 1'000'000'000;
constexpr int64_t kMostSpareDisk = 1 << 30;  // Or a twentieth of a small one.
constexpr std::chrono::seconds kLockPatience{5};

class Descriptor {
 public:
  // O_NONBLOCK keeps a pipe in a file's place from hanging the open.
  Descriptor(const fs::path& path, int flags)
      : number_(open(path.c_str(), flags | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK, 0600)) {}
  Descriptor(Descriptor&&) = delete;
  ~Descriptor() {
    if (number_ < 0) return;
    flock(number_, LOCK_UN);  // Closing wouldn't, if the process has forked meanwhile.
    close(number_);
  }

  int number() const { return number_; }

  // With pread or pwrite. Where the file system can, it goes past the page cache, which the weights
  // need. Some take the flag and then refuse.
  template <typename Call, typename Byte>
  bool transfer(const Call& call, std::span<Byte> bytes) const {
    if (number_ < 0) return false;
    bool is_direct = fcntl(number_, F_SETFL, O_DIRECT) == 0;
    for (size_t done = 0; done < bytes.size();) {
      const ssize_t count = call(number_, bytes.data() + done, bytes.size() - done, done);
      if (count > 0) {
        done += count;
      } else if (count < 0 && errno == EINVAL && is_direct) {
        is_direct = false;
        fcntl(number_, F_SETFL, 0);
      } else if (count == 0 || errno != EINTR) {
        return false;
      }
    }
    return true;
  }

 private:
  int number_;
};

struct Status {
  int64_t bytes;
  Stamp stamp;
};

// Of a regular file of this user's. One from the future would never leave, so it goes first.
std::optional<Status> status_of(const fs::path& path) {
  struct stat status {};
  if (lstat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode) || status.st_uid != geteuid())
    return {};
  const timespec time = status.st_mtim;
  const bool is_credible = time.tv_sec > 0 && time.tv_sec < stamp_of_now() / kNanoseconds + 60;
  return Status{status.st_size, is_credible ? time.tv_sec * kNanoseconds + time.tv_nsec : 0};
}

bool set_stamp(const fs::path& path, Stamp stamp) {
  const timespec time{stamp / kNanoseconds, stamp % kNanoseconds};
  const std::array times = {time, time};
  return utimensat(AT_FDCWD, path.c_str(), times.data(), AT_SYMLINK_NOFOLLOW) == 0;
}

// What the file "usage" holds.
struct Usage {
  int64_t bytes = 0;
  uint64_t check = 0;

  uint64_t right_check() const { return checksum(std::as_bytes(std::span(&bytes, 1))); }
};

}  // namespace

Stamp stamp_of_now() {
  const auto time = std::chrono::system_clock::now().time_since_epoch();
  return std::chrono::duration_cast<std::chrono::nanoseconds>(time).count();
}

Folder::Folder(const fs::path& parent, int64_t most_bytes) : most_bytes_(most_bytes) {
  std::error_code ignored;
  path_ = absolute(parent, ignored) / "abyssal-prompts";
  claim();
}

void Folder::claim() const {
  const auto refuse = [&](const std::string& cause) {
    fail("cannot use ", quote(path_.string()), " for disk_cache: ", cause);
  };
  const auto refuse_by_errno = [&] { refuse(std::generic_category().message(errno)); };
  std::error_code error;
  create_directories(path_.parent_path(), error);
  if (!error && mkdir(path_.c_str(), 0700) != 0) error.assign(errno, std::generic_category());
  // A full disk costs only the cache, and each write tries again.
  if (error.value() == ENOSPC || error.value() == EDQUOT) return;
  struct stat status {};
  if (lstat(path_.c_str(), &status) != 0) refuse(error.message());
  if (!S_ISDIR(status.st_mode)) refuse("it is a file or a link, and not a folder");
  if (status.st_uid != geteuid()) refuse("it belongs to another user");
  if ((status.st_mode & 077) != 0) refuse("other users have access to it: make it mode 700");
  if (access(path_.c_str(), R_OK | W_OK | X_OK) != 0) refuse_by_errno();
}

bool Folder::has(const Entry& entry, int64_t bytes) const {
  const std::optional<Status> status = status_of(path_ / entry.file_name());
  return status && status->bytes == bytes;
}

bool Folder::read(const Entry& entry, std::span<std::byte> file) const {
  const fs::path path = path_ / entry.file_name();
  const Descriptor opened(path, O_RDONLY);
  require(opened.number() >= 0 || (errno != EMFILE && errno != ENFILE), "too many open files");
  return opened.transfer(pread, file);
}

bool Folder::remove(const Entry& entry) const {
  return unlink((path_ / entry.file_name()).c_str()) == 0;
}

bool Folder::renew(const Entry& entry, int64_t bytes, Stamp stamp) const {
  const fs::path path = path_ / entry.file_name();
  const std::optional<Status> status = status_of(path);
  if (!status || status->bytes != bytes) return false;
  if (status->stamp < stamp) set_stamp(path, stamp);
  return true;
}

// There is no fsync: what a power cut tears, the checksum finds.
bool Folder::write(const Entry& entry, std::span<const std::byte> file, Stamp stamp) try {
  const Rank rank = rank_of(entry, stamp);
  if (stamp == std::get<0>(refused_) && rank <= refused_) return false;  // Without counting again.
  claim();  // Someone may have deleted the folder.
  const Descriptor usage(path_ / "usage", O_RDWR | O_CREAT);
  if (usage.number() < 0 || !lock(usage.number())) return false;
  const fs::path incoming = path_ / "incoming";
  unlink(incoming.c_str());
  if (!reserve(usage.number(), std::ssize(file), rank)) return false;
  const bool is_written = Descriptor(incoming, O_WRONLY | O_CREAT | O_EXCL).transfer(pwrite, file);
  if (is_written) set_stamp(incoming, stamp);
  if (is_written && rename(incoming.c_str(), (path_ / entry.file_name()).c_str()) == 0) return true;
  unlink(incoming.c_str());
  return false;
} catch (const std::exception&) {
  return false;
}

Folder::Rank Folder::rank_of(const Entry& entry, Stamp stamp) {
  return {stamp, -entry.index, -static_cast<int>(entry.kind)};
}

// A process that was stopped with the lock is waited for only once. A file system without locks is
// let through.
bool Folder::lock(int usage) {
  const auto deadline = std::chrono::steady_clock::now() + kLockPatience;
  while (flock(usage, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    is_locked_out_ |= std::chrono::steady_clock::now() > deadline;
    if (is_locked_out_) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  is_locked_out_ = false;
  return true;
}

bool Folder::reserve(int usage, int64_t bytes, const Rank& rank) {
  Usage used;
  const bool is_known = has_counted_ && pread(usage, &used, sizeof used, 0) == sizeof used &&
                        used.check == used.right_check();
  if (!is_known || used.bytes + bytes > limit(used.bytes)) used.bytes = make_room(bytes, rank);
  has_counted_ = true;
  const bool fits = used.bytes + bytes <= limit(used.bytes);
  if (fits) {
    used.bytes += bytes;
  } else {
    refused_ = rank;
  }
  used.check = used.right_check();
  return pwrite(usage, &used, sizeof used, 0) == sizeof used && fits;
}

// The cache never takes the last of a disk.
int64_t Folder::limit(int64_t used) const {
  struct statvfs disk {};
  if (statvfs(path_.c_str(), &disk) != 0 || disk.f_blocks == 0) return most_bytes_;
  const auto bytes_in = [&](uint64_t blocks) {
    return static_cast<int64_t>(std::min<uint64_t>(blocks, (1UL << 60) / disk.f_frsize) *
                                disk.f_frsize);
  };
  const int64_t spare = std::min(bytes_in(disk.f_blocks) / 20, kMostSpareDisk);
  return std::min(most_bytes_, used + bytes_in(disk.f_bavail) - spare);
}

// Returns the size of the entries that stay. If any must go, a sixteenth more does, since counting
// them is slow.
int64_t Folder::make_room(int64_t bytes, const Rank& rank) const {
  std::vector<std::tuple<Rank, int64_t, std::string>> lower;
  int64_t used = 0;
  for (const fs::directory_entry& file : fs::directory_iterator(path_)) {
    std::string name = file.path().filename();
    const std::optional<Entry> entry = Entry::named(name);
    const std::optional<Status> status = entry ? status_of(file.path()) : std::nullopt;
    if (!status) continue;
    used += status->bytes;
    if (const Rank own = rank_of(*entry, status->stamp); own < rank)
      lower.emplace_back(own, status->bytes, std::move(name));
  }
  const int64_t most = limit(used);
  if (used + bytes <= most) return used;
  std::ranges::sort(lower);
  for (const auto& [own, size, name] : lower) {
    if (used + bytes <= most - most / 16) break;
    if (unlink((path_ / name).c_str()) == 0) used -= size;
  }
  return used;
}

}  // namespace abyssal::disk
