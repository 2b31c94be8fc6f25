#include "faulty_disk.h"

#include <fcntl.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

namespace abyssal {
namespace {

std::atomic<FaultyDisk::Fault> disk_fault = FaultyDisk::Fault::kNone;
std::atomic<int> sound_calls_left = 0;
std::atomic<int> failed_calls = 0;

int error_for(int descriptor) {
  using enum FaultyDisk::Fault;
  if (disk_fault == kNone || disk_fault == kFull || sound_calls_left-- > 0) return 0;
  if (disk_fault == kReadError) return EIO;
  return (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0 ? EINVAL : 0;
}

}  // namespace

FaultyDisk::FaultyDisk(Fault fault, int sound_calls) {
  failed_calls = 0;
  sound_calls_left = sound_calls;
  disk_fault = fault;
}

FaultyDisk::~FaultyDisk() { disk_fault = Fault::kNone; }

int FaultyDisk::failures() { return failed_calls; }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" ssize_t __real_pread(int descriptor, void* out, size_t bytes, off_t offset);

extern "C" ssize_t __wrap_pread(int descriptor, void* out, size_t bytes, off_t offset) {
  const int error = error_for(descriptor);
  if (error == 0) return __real_pread(descriptor, out, bytes, offset);
  ++failed_calls;
  errno = error;
  return -1;
}

extern "C" ssize_t __real_pwrite(int descriptor, const void* in, size_t bytes, off_t offset);

// A full disk has one more block for each file.
extern "C" ssize_t __wrap_pwrite(int descriptor, const void* in, size_t bytes, off_t offset) {
  if (disk_fault != FaultyDisk::Fault::kFull || sound_calls_left-- > 0)
    return __real_pwrite(descriptor, in, bytes, offset);
  if (offset == 0) return __real_pwrite(descriptor, in, std::min<size_t>(bytes, 4096), 0);
  ++failed_calls;
  errno = ENOSPC;
  return -1;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace abyssal
