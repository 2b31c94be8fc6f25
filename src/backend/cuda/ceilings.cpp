#include "backend/cuda/kernels/ceilings.h"

#include <algorithm>

#include "backend/cuda/gpu.h"

namespace abyssal::cuda {

Ceilings measure_ceilings(int ordinal) {
  constexpr int kTries = 5;
  constexpr double kLeastSeconds = 0.01;
  const Card device(ordinal);
  const Stream stream(device);
  const int64_t bytes = int64_t{device.processors} << 23;  // Far more than its caches hold.
  const Memory memory = allocate_on(device, bytes);
  stream.zero(memory.get(), bytes);
  const auto best_rate = [&](const std::function<int64_t(int rounds)>& loop) {
    double best = 0;
    for (int rounds = 1, tries = 0; tries < kTries;) {
      int64_t done = 0;
      const double seconds = stream.seconds_for([&] { done = loop(rounds); });
      best = std::max(best, static_cast<double>(done) / seconds);
      if (seconds < kLeastSeconds) {
        rounds *= 2;
      } else {
        tries += 1;
      }
    }
    return best;
  };
  const double read = best_rate([&](int rounds) {
    for (int i = 0; i < rounds; ++i) read_loop(stream, memory.get(), bytes);
    return rounds * bytes;
  });
  const double bf16 =
      best_rate([&](int rounds) { return bf16_loop(stream, memory.get(), rounds); });
  const double int8 =
      best_rate([&](int rounds) { return int8_loop(stream, memory.get(), rounds); });
  return {read, bf16, int8, int8, bf16, bf16};
}

}  // namespace abyssal::cuda
