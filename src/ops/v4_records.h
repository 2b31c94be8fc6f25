// DeepSeek V4's FP8 cache, as FlashMLA lays it out. A page holds, for each token, 448 E4M3 codes
// and 64 BF16 values, and after all of those, for each token, 7 E8M0 scales and a spare byte.
#pragma once

#include "backend/host/host_cache.h"
#include "ops/argument.h"
#include "ops/operators.h"

namespace abyssal::ops {

constexpr int kV4TokenBytes = 584;

// [pages, page size, 1, 584]. Pages may lie any distance apart.
Argument v4_cache_of(const char* name, const Array& cache);

// Collects records of such caches into one page of BF16, which the attention kernels can read.
// That type holds a code times a power of two exactly.
class V4Records {
 public:
  // Returns the position that the record will have in that page.
  int add(const Argument& cache, int slot);
  // Fills the page, in the state's scratch, with those added since the last time.
  HostCache gather(Operators::Impl& state);

 private:
  struct Record {
    const std::byte* values;
    const std::byte* scales;
  };

  std::vector<Record> records_;
};

}  // namespace abyssal::ops
