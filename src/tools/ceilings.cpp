#include <algorithm>
#include <atomic>
#include <cstring>

#include "abyssal/benchmark.h"
#include "backend/cuda/gpu.h"
#include "core/error.h"
#include "core/memory.h"
#include "core/stopwatch.h"
#include "core/system.h"
#include "core/thread_pool.h"
#include "load/devices.h"

namespace abyssal {
namespace {

// Raises `best` to the rate of one round, since noise only ever slows one down. `work` returns what
// a task did.
template <typename Work>
void try_rate(ThreadPool& pool, double& best, const Work& work) {
  std::atomic<int64_t> done = 0;
  const double seconds =
      seconds_taken([&] { pool.run(pool.size(), [&](int task, int) { done += work(task); }); });
  best = std::max(best, static_cast<double>(done) / seconds);
}

}  // namespace

Ceilings measure_ceilings(const Options& options) {
  const Settings settings(options);
  if (settings.gpu) return cuda::measure_ceilings(*settings.gpu);
  require(settings.is_on_cpu(), "the ceilings of ", options.device, " can't be measured");
  const cpu::KernelTable* kernels = choose_kernels(settings);
  require(kernels != nullptr, "ceilings need vector kernels, and the scalar reference is in use");
  const int threads = settings.threads;
  ThreadPool pool(threads);

  // Far more than any cache holds.
  const int64_t share = std::max((int64_t{1} << 30) / threads, int64_t{32} << 20) / 4096 * 4096;
  require(
      threads * share <= std::min(available_memory(), settings.memory_left().value_or(INT64_MAX)),
      "measuring bandwidth needs ", format_bytes(threads * share), " of memory");
  const Mapping memory(threads * share, Mapping::Pages::kHuge);
  pool.run(threads, [&](int task, int) { std::memset(memory.data() + task * share, 1, share); });

  // The loops take turns, so that a bad moment spoils none of them.
  constexpr int kRounds = 12;
  Ceilings best{};
  for (int round = 0; round < kRounds; ++round) {
    try_rate(pool, best.read_bytes_per_second, [&](int task) {
      return kernels->floats->read_loop(memory.data() + task * share, share, round);
    });
    try_rate(pool, best.f32_multiply_adds_per_second,
             [&](int) { return kernels->floats->peak_loop(8'000'000); });
    try_rate(pool, best.int8_multiply_adds_per_second,
             [&](int) { return kernels->integers->peak_loop(800'000); });
    try_rate(pool, best.q8_multiply_adds_per_second,
             [&](int) { return kernels->integers->byte_peak_loop(2'000'000); });
  }
  return best;
}

}  // namespace abyssal
