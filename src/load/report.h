// What users are told of a load plan.
#pragma once

#include "load/plan.h"

namespace abyssal {

ModelInfo report(const LoadPlan& plan, const ModelFiles& files, const Settings& settings,
                 const Device& device, bool times_disk = true);

// If the plan has a shortfall, throws an error that names an option with which it wouldn't.
void require_fit(const LoadPlan& plan, const ModelFiles& files, const Settings& settings);

}  // namespace abyssal
