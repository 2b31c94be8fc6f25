#pragma once

#include <vector>

#include "checkpoint/weight_spec.h"
#include "model/config.h"

namespace abyssal {

// Every weight of a model, once, for the loader, the converter and the load plan. Converted files
// store these names and stacking orders, so changing one needs a new format version.
std::vector<WeightSpec> weight_table(const ModelConfig& config);

}  // namespace abyssal
