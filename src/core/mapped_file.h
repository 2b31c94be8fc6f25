#pragma once

#include <atomic>

#include "core/file.h"
#include "core/memory.h"

namespace abyssal {

// A read-only mapping that outlives its file's truncation. A page that can't be read would end the
// process with SIGBUS. Here the whole mapping turns into zeros, and is_lost() says so.
class MappedFile {
 public:
  explicit MappedFile(const File& file);
  MappedFile(MappedFile&&) = delete;
  ~MappedFile();

  const std::byte* data() const { return memory_.data(); }
  bool is_lost() const { return is_lost_; }

  // Unmaps the pages of a range, until they are next read.
  void let_go(int64_t offset, int64_t bytes) const;

 private:
  friend class BusErrors;

  int64_t bytes_;
  Mapping memory_;
  std::atomic<bool> is_lost_ = false;
  MappedFile* next_ = nullptr;  // Among all of the process.
};

}  // namespace abyssal
