// Cuts a model up among ranks. Each then runs a narrower model, whose branches add up to the
// whole's.
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/weight_plan.h"

namespace abyssal {

// With fewer heads and narrower MLPs. The vocabulary and the number of experts stay, since tokens
// and routing are everyone's. Throws if some rank would be left with nothing of one kind.
ModelConfig narrowed(const ModelConfig& whole, const Portion& portion);

WeightPlan cut_out(const WeightPlan& plan, const ModelConfig& whole, const Portion& portion);

}  // namespace abyssal
