#pragma once

#include <cstdint>

namespace abyssal {

// While one of these lives, some of the library's reads fail. The linker sends them all here.
class FaultyDisk {
 public:
  enum class Fault : uint8_t { kNone, kReadError, kNoDirectReads };

  explicit FaultyDisk(Fault fault, int sound_reads = 0);  // So many succeed first.
  FaultyDisk(FaultyDisk&&) = delete;
  ~FaultyDisk();

  static int failures();  // Since the last was made.
};

}  // namespace abyssal
