#pragma once

#include "load/plan.h"

namespace abyssal {

// Reads a little of `sample`, a file of the model, to learn the disk's rate.
DiskForecast forecast(const LoadPlan& plan, const std::optional<std::filesystem::path>& sample,
                      const Settings& settings);

// How much of a weight one token's decode step multiplies with.
double share_read(const WeightSpec& spec, const ModelConfig& config);

}  // namespace abyssal
