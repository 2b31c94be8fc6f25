#include "load/ram_budget.h"

#include <algorithm>

#include "core/system.h"

namespace abyssal {
namespace {

// Under `memory`, a process needs some beyond the plan and what it has already: for Python's
// imports and the requests, for each weight's reader and name, and for a tokenizer while that is
// built.
constexpr int64_t kProcessGrowth = 32 << 20;
constexpr int64_t kBytesPerWeight = 1536;
constexpr int64_t kTokenizerBytesPerToken = 2048;
constexpr int64_t kMostSpareUnderLimit = 256 << 20;

}  // namespace

// The ranks on a machine all plan before any of them loads. Engines that map one file share its
// pages.
RamBudget::RamBudget(const ModelFiles& files, const Settings& settings, const WeightPlan& weights,
                     bool maps) {
  const int64_t shared = maps ? files.converted->file().mapped_by_another() : 0;
  available = available_memory("/", std::min(shared, weights.bytes)) / settings.seat.local_ranks;
  if (!settings.memory) return;
  const int64_t tokens = files.has_tokenizer() ? files.config.vocab_size : 0;
  process_bytes = resident_memory() + kProcessGrowth + kTokenizerBytesPerToken * tokens +
                  kBytesPerWeight * std::ssize(weights.weights);
  const int64_t allowed = *settings.memory - process_bytes;
  leaves_machine_room = allowed < available - available / 10;
  available = std::clamp<int64_t>(allowed, 0, available);
}

int64_t RamBudget::spare(int64_t room) const {
  return leaves_machine_room ? std::min(room / 10, kMostSpareUnderLimit) : room / 10;
}

}  // namespace abyssal
