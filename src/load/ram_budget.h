#pragma once

#include "load/model_files.h"

namespace abyssal {

// The RAM that one rank's plan may take: what the machine has free, within `memory`.
struct RamBudget {
  RamBudget() = default;
  // `maps`: the weights will be used where the converted file is mapped.
  RamBudget(const ModelFiles& files, const Settings& settings, const WeightPlan& weights,
            bool maps);

  // What is kept for the rest of the process and the machine, of the `room` that weights leave.
  int64_t spare(int64_t room) const;

  int64_t available = 0;
  int64_t process_bytes = 0;         // What `memory` keeps for all but the plan.
  bool leaves_machine_room = false;  // `memory` does.
};

}  // namespace abyssal
