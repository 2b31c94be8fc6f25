#include "core/checksum.h"

#define XXH_INLINE_ALL  // So that there is nothing to link.
#include <xxhash.h>

static_assert(XXH_VERSION_NUMBER >= 800, "XXH3 gave other values before xxHash 0.8");

namespace abyssal {

uint64_t checksum(std::span<const std::byte> bytes, uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

}  // namespace abyssal
