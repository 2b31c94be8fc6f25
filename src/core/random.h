// Counter-based random numbers: a draw depends on its seed and index, never on the order of calls.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace abyssal {

// Output `index` of the SplitMix64 generator, started from the scrambled seed.
inline uint64_t random_bits(uint64_t seed, uint64_t index) {
  const auto scramble = [](uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
  };
  return scramble(scramble(seed) + (index + 1) * 0x9E3779B97F4A7C15U);
}

// Uniform in [0, 1).
inline double random_unit(uint64_t seed, uint64_t index) {
  return static_cast<double>(random_bits(seed, index) >> 11) * 0x1p-53;
}

// Uniform in [-limit, limit), in 16-bit steps.
inline void fill_random(uint64_t seed, float limit, float* out, int64_t count) {
  constexpr int64_t kRun = 256;
  for (int64_t first = 0; first < count; first += kRun) {
    int16_t steps[kRun];
    const int64_t size = std::min(kRun, count - first);
    for (int64_t i = 0; i < size; i += 4) {
      const uint64_t bits = random_bits(seed, first + i);
      std::memcpy(&steps[i], &bits, sizeof bits);
    }
    for (int64_t i = 0; i < size; ++i)
      out[first + i] = static_cast<float>(steps[i]) * (limit / 32768);
  }
}

}  // namespace abyssal
