#include "core/memory.h"

#include <sys/mman.h>

#include <cerrno>
#include <system_error>

#include "core/error.h"
#include "core/file.h"
#include "core/numa.h"

namespace abyssal {

Mapping::Mapping(int64_t bytes, Pages pages, Readers readers) {
  map(bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1);
  if (bytes == 0) return;
  madvise(data(), bytes, pages == Pages::kHuge ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
  if (readers == Readers::kAll) interleave({data(), static_cast<size_t>(bytes)});
}

Mapping::Mapping(const File& file, int64_t bytes) {
  map(bytes, PROT_READ, MAP_SHARED, file.descriptor());
}

void Mapping::map(int64_t bytes, int protection, int flags, int descriptor) {
  if (bytes == 0) return;
  void* memory = mmap(nullptr, bytes, protection, flags, descriptor, 0);
  if (memory == MAP_FAILED) {
    fail("cannot map ", format_bytes(bytes),
         " of memory: ", std::generic_category().message(errno));
  }
  memory_ = {static_cast<std::byte*>(memory), Unmap{static_cast<size_t>(bytes)}};
}

void Mapping::Unmap::operator()(std::byte* memory) const { munmap(memory, bytes); }

}  // namespace abyssal
