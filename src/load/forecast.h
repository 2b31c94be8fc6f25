#pragma once

#include "load/plan.h"

namespace abyssal {

// Reads a little of the model's largest file, if it is there, to learn the disk's rate.
DiskForecast forecast(const LoadPlan& plan, const ModelFiles& files, const Settings& settings);

// How much of a weight one token's decode step multiplies with.
double share_read(const WeightSpec& spec, const ModelConfig& config);

}  // namespace abyssal
