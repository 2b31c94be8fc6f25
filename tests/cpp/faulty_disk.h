#pragma once

#include <cstdint>

namespace abyssal {

// While one of these lives, some of the library's reads or writes fail. The linker sends them all
// here.
class FaultyDisk {
 public:
  enum class Fault : uint8_t { kNone, kReadError, kNoDirectReads, kFull };

  explicit FaultyDisk(Fault fault, int sound_calls = 0);  // So many succeed first.
  FaultyDisk(FaultyDisk&&) = delete;
  ~FaultyDisk();

  static int failures();  // Since the last was made.
};

}  // namespace abyssal
