#include "backend/cuda/offload/link.h"

#include <unistd.h>

#include <algorithm>

namespace abyssal::cuda {

// A page at either end may be shared with another range, and none can be pinned twice.
Memory Link::pin(std::span<const std::byte> bytes) {
  const size_t page = sysconf(_SC_PAGESIZE);
  const size_t before = -reinterpret_cast<uintptr_t>(bytes.data()) % page;
  if (bytes.size() < before + page) return {};
  const std::span pages = bytes.subspan(before, (bytes.size() - before) / page * page);
  const Memory held = pin_in_place(stream_.device(), pages);
  if (!held) return {};
  const std::byte* end = pages.data() + pages.size();
  pinned_[end] = pages.data();
  return {held.get(), [this, held, end](std::byte*) {
            cudaStreamSynchronize(stream_.handle());  // A failed device reads nothing more.
            pinned_.erase(end);
          }};
}

// The driver refuses a copy that is only partly pinned.
void Link::send(std::span<const std::byte> host, std::byte* device) {
  while (!host.empty()) {
    const auto range = pinned_.upper_bound(host.data());
    const bool is_pinned = range != pinned_.end() && range->second <= host.data();
    int64_t bytes = std::ssize(host);
    if (range != pinned_.end())
      bytes = std::min(bytes, (is_pinned ? range->first : range->second) - host.data());
    is_pinned ? stream_.copy(device, host.data(), bytes) : ring_.upload(host.first(bytes), device);
    host = host.subspan(bytes);
    device += bytes;
  }
}

}  // namespace abyssal::cuda
