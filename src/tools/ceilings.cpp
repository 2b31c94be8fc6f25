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

struct CeilingMeter::Impl {
  explicit Impl(const Options& options) : settings(options), pool(settings.threads) {
    if (settings.gpu) return;
    require(settings.is_on_cpu(), "the ceilings of ", options.device, " can't be measured");
    kernels = choose_kernels(settings);
    require(kernels != nullptr, "ceilings need vector kernels, and the scalar reference is in use");

    // Far more than any cache holds.
    const int threads = settings.threads;
    share = std::max((int64_t{1} << 30) / threads, int64_t{32} << 20) / 4096 * 4096;
    require(
        threads * share <= std::min(available_memory(), settings.memory_left().value_or(INT64_MAX)),
        "measuring bandwidth needs ", format_bytes(threads * share), " of memory");
    memory = Mapping(threads * share, Mapping::Pages::kHuge);
    pool.run(threads, [&](int task, int) { std::memset(memory.data() + task * share, 1, share); });
  }

  Ceilings measure_cpu();

  Settings settings;
  ThreadPool pool;
  const cpu::KernelTable* kernels = nullptr;
  int64_t share = 0;
  Mapping memory;
};

CeilingMeter::CeilingMeter(const Options& options) : impl_(std::make_unique<Impl>(options)) {}
CeilingMeter::CeilingMeter(CeilingMeter&&) noexcept = default;
CeilingMeter& CeilingMeter::operator=(CeilingMeter&&) noexcept = default;
CeilingMeter::~CeilingMeter() = default;

Ceilings CeilingMeter::measure() {
  const std::optional<int> gpu = impl_->settings.gpu;
  return gpu ? cuda::measure_ceilings(*gpu) : impl_->measure_cpu();
}

Ceilings measure_ceilings(const Options& options) { return CeilingMeter(options).measure(); }

Ceilings CeilingMeter::Impl::measure_cpu() {
  // The loops take turns, so that a bad moment spoils none of them.
  constexpr int kRounds = 6;
  const cpu::IntegerKernels& integers = *kernels->integers;
  Ceilings best{};
  for (int round = 0; round < kRounds; ++round) {
    try_rate(pool, best.read_bytes_per_second, [&](int task) {
      return kernels->floats->read_loop(memory.data() + task * share, share, round);
    });
    const auto try_peak = [&](double& peak, int64_t (*loop)(int64_t), int iterations = 2'000'000) {
      if (loop != nullptr) try_rate(pool, peak, [&](int) { return loop(iterations); });
    };
    try_peak(best.f32_multiply_adds_per_second, kernels->floats->peak_loop);
    try_peak(best.int8_multiply_adds_per_second, integers.peak_loop, 200'000);
    try_peak(best.q8_multiply_adds_per_second, integers.byte_peak_loop);
    try_peak(best.attention_multiply_adds_per_second, integers.pair_peak_loop);
    if (kernels->rounds_to_bf16()) {
      try_peak(best.bf16_multiply_adds_per_second, kernels->special->peak_loop);
    } else if (kernels->special != nullptr) {
      try_peak(best.int8_multiply_adds_per_second, kernels->special->peak_loop);
      try_peak(best.q8_multiply_adds_per_second, kernels->special->peak_loop);
    }
  }
  for (double* peak :
       {&best.attention_multiply_adds_per_second, &best.bf16_multiply_adds_per_second}) {
    if (*peak == 0) *peak = best.f32_multiply_adds_per_second;
  }
  return best;
}

}  // namespace abyssal
