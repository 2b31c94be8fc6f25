#pragma once

#include "load/plan.h"

namespace abyssal {

// `times_disk` reads a little of the model's largest file, if that is there.
DiskForecast forecast(const LoadPlan& plan, const ModelFiles& files, const Settings& settings,
                      bool times_disk);

// How much of a weight one token's decode step multiplies with.
double share_read(const WeightSpec& spec, const ModelConfig& config);

}  // namespace abyssal
