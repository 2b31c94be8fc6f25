#include "backend/devices.h"

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <set>

#include "backend/check/suite.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/instruction_sets.h"
#include "backend/cuda/gpu.h"
#include "backend/plugin.h"
#include "backend/reference/reference_backend.h"
#include "core/error.h"
#include "core/system.h"
#include "parallel/job.h"

namespace abyssal {
namespace {

std::string forced_isa(const Options& options) {
  const char* variable = std::getenv("ABYSSAL_ISA");
  return options.isa.empty() && variable != nullptr ? variable : options.isa;
}

void require_sound(Backend& backend, const std::string& device) {
  if (const std::optional<std::string> operation = check::fails_quick_cases(backend)) {
    fail("the ", backend.name(), " kernels gave a wrong result for '", *operation,
         "' in their self-check: use device=cpu, and please report the output of `abyssal check "
         "--device ",
         device, '`');
  }
}

}  // namespace

int choose_threads(const Options& options) { return choose_threads(options, seat_of(options)); }

int choose_threads(const Options& options, const Seat& seat) {
  constexpr int kMaxThreads = 1024;
  const int threads = options.threads ? *options.threads
                                      : available_cores("/", seat.core_sharers, seat.local_ranks);
  require(threads >= 1 && threads <= kMaxThreads, "threads must be from 1 to ", kMaxThreads,
          ", not ", threads);
  return threads;
}

std::optional<int> gpu_of(const Options& options) {
  constexpr int kMaxGpus = 64;
  if (options.device == "cpu" || options.plugin) return {};
  require(!options.device.starts_with("torch:"), "device ", quote(options.device),
          " is in the Python package, and not in the C++ library");
  const int turn = seat_of(options).local_rank;
  if (options.device == "cuda") return turn > 0 ? turn % cuda::count_devices() : 0;
  for (int ordinal = 0; ordinal < kMaxGpus; ++ordinal) {
    if (options.device == concat("cuda:", ordinal)) return ordinal;
  }
  fail("device must be cpu, cuda, one of several GPUs such as cuda:1, or torch:NAME, not ",
       quote(options.device));
}

void require_sound_gpu(int ordinal) {
  static std::mutex mutex;
  static std::set<int> sound;  // A fact about the machine.
  const std::lock_guard lock(mutex);
  if (sound.contains(ordinal)) return;
  require_sound(*cuda::make_backend(ordinal), "cuda");
  sound.insert(ordinal);
}

std::vector<const cpu::KernelTable*> allowed_kernels(const Options& options) {
  const std::string forced = forced_isa(options);
  if (forced == "scalar") return {nullptr};
  if (forced.empty()) {
    std::vector<const cpu::KernelTable*> tables = cpu::supported_tables();
    if (tables.empty()) tables.push_back(nullptr);
    return tables;
  }
  for (const cpu::KernelTable* table : cpu::supported_tables(forced == "amx")) {
    if (forced == table->name) return {table};
  }
  std::string names = "scalar";
  for (const cpu::KernelTable* table : cpu::supported_tables()) names += concat(", ", table->name);
  fail(options.isa.empty() ? "ABYSSAL_ISA" : "isa", " is ", quote(forced),
       ", but this CPU can run only: ", names);
}

const cpu::KernelTable* best_sound(std::span<const cpu::KernelTable* const> tables) {
  const auto found =
      std::find_if(tables.rbegin(), tables.rend(), [](const cpu::KernelTable* table) {
        if (table == nullptr || table->rounds_to_bf16()) return false;
        return table->trust == cpu::Trust::kRunOnHardware ||
               !check::fails_quick_cases(*make_backend(table, 1));
      });
  return found == tables.rend() ? nullptr : *found;
}

const cpu::KernelTable* choose_kernels(const Options& options) {
  const std::vector<const cpu::KernelTable*> allowed = allowed_kernels(options);
  if (!forced_isa(options).empty()) return allowed[0];
  static const cpu::KernelTable* const best = best_sound(allowed);  // A fact about the processor.
  return best;
}

std::unique_ptr<HostBackend> make_backend(const cpu::KernelTable* kernels, int threads) {
  if (kernels == nullptr) return std::make_unique<ReferenceBackend>(threads);
  return std::make_unique<cpu::CpuBackend>(*kernels, threads);
}

std::unique_ptr<Backend> make_unchecked_backend(const Options& options) {
  if (options.plugin)
    return options.plugin->make_backend(choose_threads(options), seat_of(options));
  if (const std::optional<int> gpu = gpu_of(options))
    return cuda::make_backend(*gpu, options.graphs);
  return make_backend(choose_kernels(options), choose_threads(options));
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  if (const std::optional<int> gpu = gpu_of(options)) require_sound_gpu(*gpu);
  if (options.plugin && !options.plugin->trusted())
    require_sound(*make_unchecked_backend(options), options.device);
  return make_unchecked_backend(options);
}

}  // namespace abyssal
