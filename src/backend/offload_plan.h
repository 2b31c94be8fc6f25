#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>

#include "backend/specs.h"

namespace abyssal {

// What a GPU sets aside for the routed experts that it leaves in RAM.
struct OffloadPlan {
  int64_t hot_bytes = 0;     // For copies of those that are chosen most.
  int64_t buffer_bytes = 0;  // Each of two, through which a prompt's are streamed. 0: none are.
  std::optional<int> stream_rows = {};  // An expert with so many is. Unset: by measured rates.
};

constexpr int64_t kOffloadRingBytes = 16 << 20;

// The RAM for rows on their way to the CPU and back, and for the CPU's work on them.
constexpr int64_t offload_ram_bytes(const Limits& limits) {
  const int64_t worked = std::max(limits.rows, limits.expert_rows);
  return 4 * (2L * limits.batch_rows() * limits.stream_width +
              worked * (3L * limits.stream_width + limits.hidden_width));
}

}  // namespace abyssal
