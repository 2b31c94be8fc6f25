#include "backend/devices.h"

#include <algorithm>
#include <cstdlib>

#include "backend/check/suite.h"
#include "backend/cpu/cpu_backend.h"
#include "backend/cpu/instruction_sets.h"
#include "backend/reference/reference_backend.h"
#include "core/error.h"
#include "core/system.h"

namespace abyssal {

int choose_threads(const Options& options) {
  constexpr int kMaxThreads = 1024;
  const int threads = options.threads ? *options.threads : available_cores();
  require(threads >= 1 && threads <= kMaxThreads, "threads must be from 1 to ", kMaxThreads,
          ", not ", threads);
  return threads;
}

std::vector<const cpu::KernelTable*> allowed_kernels(const Options& options) {
  require(options.device == "cpu", "device ", quote(options.device),
          " is not in this build, which has only 'cpu'");
  const char* variable = std::getenv("ABYSSAL_ISA");
  const std::string forced = options.isa.empty() && variable != nullptr ? variable : options.isa;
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
        if (table->rounds_to_bf16()) return false;
        return table->trust == cpu::Trust::kRunOnHardware ||
               check::passes_quick_cases(*make_backend(table, 1));
      });
  return found == tables.rend() ? nullptr : *found;
}

const cpu::KernelTable* choose_kernels(const Options& options) {
  const std::vector<const cpu::KernelTable*> allowed = allowed_kernels(options);
  if (allowed.size() == 1) return allowed[0];
  static const cpu::KernelTable* const best = best_sound(allowed);  // A fact about the processor.
  return best;
}

std::unique_ptr<HostBackend> make_backend(const cpu::KernelTable* kernels, int threads) {
  if (kernels == nullptr) return std::make_unique<ReferenceBackend>(threads);
  return std::make_unique<cpu::CpuBackend>(*kernels, threads);
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  return make_backend(choose_kernels(options), choose_threads(options));
}

}  // namespace abyssal
