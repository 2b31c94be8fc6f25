#pragma once

#include <vector>

#include "core/file.h"
#include "core/memory.h"

namespace abyssal {

// The ranges of files that one thread has read. Asking for a long range first, and then for its
// pieces, makes one large read of many small ones.
class ReadBuffer {
 public:
  enum class Way : uint8_t {
    kCached,
    kDirect,  // Takes neither a core nor memory for the page cache.
  };
  static constexpr int kSlack = 64;  // So many bytes past a range may be loaded, and mean nothing.

  explicit ReadBuffer(Way way = Way::kCached) : way_(way) {}

  // Valid until clear(). It throws if the file has been written to since it was opened.
  const std::byte* read(const File& file, int64_t offset, int64_t bytes);
  void clear();

  int64_t bytes_read() const { return bytes_read_; }  // Since clear().

 private:
  struct Held {
    const File* file;
    int64_t offset;
    int64_t bytes;
    const std::byte* data;
  };

  std::byte* take(int64_t bytes);

  Way way_;
  std::vector<Held> held_;
  std::vector<Mapping> memory_;  // The last is the largest, and the only one that outlives clear().
  int64_t capacity_ = 0;
  int64_t used_ = 0;
  int64_t bytes_read_ = 0;
};

}  // namespace abyssal
