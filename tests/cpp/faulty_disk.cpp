#include "faulty_disk.h"

#include <fcntl.h>

#include <atomic>
#include <cerrno>

namespace abyssal {
namespace {

std::atomic<FaultyDisk::Fault> disk_fault = FaultyDisk::Fault::kNone;
std::atomic<int> sound_reads_left = 0;
std::atomic<int> failed_reads = 0;

int error_for(int descriptor) {
  using enum FaultyDisk::Fault;
  if (disk_fault == kNone || sound_reads_left-- > 0) return 0;
  if (disk_fault == kReadError) return EIO;
  return (fcntl(descriptor, F_GETFL) & O_DIRECT) != 0 ? EINVAL : 0;
}

}  // namespace

FaultyDisk::FaultyDisk(Fault fault, int sound_reads) {
  failed_reads = 0;
  sound_reads_left = sound_reads;
  disk_fault = fault;
}

FaultyDisk::~FaultyDisk() { disk_fault = Fault::kNone; }

int FaultyDisk::failures() { return failed_reads; }

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names.
extern "C" ssize_t __real_pread(int descriptor, void* out, size_t bytes, off_t offset);

extern "C" ssize_t __wrap_pread(int descriptor, void* out, size_t bytes, off_t offset) {
  const int error = error_for(descriptor);
  if (error == 0) return __real_pread(descriptor, out, bytes, offset);
  ++failed_reads;
  errno = error;
  return -1;
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)

}  // namespace abyssal
