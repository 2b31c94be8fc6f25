// The RAM that the prompt cache on disk may take, which the plan must count and the engine keep to.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/numbers.h"

namespace abyssal {

constexpr int kRestoresAtOnce = 2;
constexpr int kReadersOfARestore = 6;
// For copies of pages that were evicted before their turn to be written came.
constexpr int64_t kRescuedBytes = 64 << 20;

// In whole huge pages, which a disk fills in one request.
constexpr int64_t kHugePageBytes = 2 << 20;
constexpr int64_t entry_buffer_bytes(int64_t bytes) { return round_up(bytes, kHugePageBytes); }

constexpr int64_t disk_cache_memory(int64_t page_bytes, int64_t sliding_bytes, int window_pages) {
  const int64_t page = entry_buffer_bytes(page_bytes);
  const int64_t window = entry_buffer_bytes(sliding_bytes);
  return kRestoresAtOnce * (kReadersOfARestore * page + window_pages * window) +
         std::max(page, window) + kRescuedBytes;
}

}  // namespace abyssal
