#pragma once

#include <atomic>

#include "engine/disk/folder.h"

namespace abyssal::disk {

// What the threads that write and that read have in common. The counters are DiskCacheTotals'.
struct Store {
  Folder folder;
  EntryCodec codec;
  int window_pages;

  std::atomic<int64_t> restored_tokens = 0;
  std::atomic<int64_t> read_bytes = 0;
  std::atomic<double> read_seconds = 0;
  std::atomic<int64_t> written_bytes = 0;
  std::atomic<int64_t> damaged = 0;
  std::atomic<int64_t> unwritten = 0;

  bool has(const Entry& entry) const { return folder.has(entry, codec.file_bytes(entry.kind)); }
};

}  // namespace abyssal::disk
