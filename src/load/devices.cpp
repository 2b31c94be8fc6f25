#include "load/devices.h"

#include <algorithm>
#include <mutex>
#include <set>

#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/instruction_sets.h"
#include "backend/cuda/gpu.h"
#include "backend/plugin.h"
#include "backend/reference/reference_backend.h"
#include "check/suite.h"
#include "core/error.h"

namespace abyssal {
namespace {

void require_sound(Backend& backend, const std::string& device) {
  if (const std::optional<std::string> operation = check::fails_quick_cases(backend)) {
    fail("the ", backend.capabilities().name, " kernels gave a wrong result for '", *operation,
         "' in their self-check: use device=cpu, and please report the output of `abyssal check "
         "--device ",
         device, '`');
  }
}

}  // namespace

void require_sound_gpu(int ordinal) {
  static std::mutex mutex;
  static std::set<int> sound;  // A fact about the machine.
  const std::lock_guard lock(mutex);
  if (sound.contains(ordinal)) return;
  require_sound(*cuda::make_backend(ordinal), "cuda");
  sound.insert(ordinal);
}

std::vector<const cpu::KernelTable*> allowed_kernels(const Settings& settings) {
  const std::string& forced = settings.isa;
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
  fail(settings.given.isa.empty() ? "ABYSSAL_ISA" : "isa", " is ", quote(forced),
       ", but this CPU can run only: ", names);
}

const cpu::KernelTable* best_sound(std::span<const cpu::KernelTable* const> tables) {
  const auto found =
      std::find_if(tables.rbegin(), tables.rend(), [](const cpu::KernelTable* table) {
        if (table == nullptr || table->rounds_to_bf16() || table->trust == cpu::Trust::kUntimed)
          return false;
        return table->trust == cpu::Trust::kRunOnHardware ||
               !check::fails_quick_cases(*make_backend(table, 1));
      });
  return found == tables.rend() ? nullptr : *found;
}

const cpu::KernelTable* choose_kernels(const Settings& settings) {
  if (!settings.isa.empty()) return allowed_kernels(settings)[0];
  // A fact about the processor.
  static const cpu::KernelTable* const best = best_sound(cpu::supported_tables(false));
  return best;
}

std::unique_ptr<HostBackend> make_backend(const cpu::KernelTable* kernels, int threads) {
  if (kernels == nullptr) return std::make_unique<ReferenceBackend>(threads);
  return std::make_unique<cpu::CpuBackend>(*kernels, threads);
}

std::unique_ptr<Backend> make_unchecked_backend(const Settings& settings) {
  const Options& given = settings.given;
  if (given.plugin) return given.plugin->make_backend(settings.threads, settings.seat);
  if (settings.gpu) return cuda::make_backend(*settings.gpu, given.graphs);
  return make_backend(choose_kernels(settings), settings.threads);
}

std::unique_ptr<Backend> make_backend(const Settings& settings) {
  const Options& given = settings.given;
  if (settings.gpu) {
    require_sound_gpu(*settings.gpu);
  } else if (!settings.is_on_cpu() && !(given.plugin && given.plugin->trusted())) {
    require_sound(*make_unchecked_backend(settings), given.device);
  }
  return make_unchecked_backend(settings);
}

}  // namespace abyssal
