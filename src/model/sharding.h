// Tensor and expert parallelism. Each rank runs a narrower model, whose branches add up to the
// whole's.
#pragma once

#include "model/config.h"
#include "weights/weight_plan.h"

namespace abyssal {

// With fewer heads and narrower MLPs. The vocabulary and the number of experts stay, since tokens
// and routing are everyone's. Throws if some rank would be left with nothing of one kind.
ModelConfig shard_config(const ModelConfig& whole, const Shard& shard);

WeightPlan shard_weights(WeightPlan plan, const ModelConfig& whole, const Shard& shard);

}  // namespace abyssal
