#pragma once

#include <string>

#include "load/plan.h"

namespace abyssal {

// All that the contents of a KV cache depend on, but for the tokens and for rounding. It reads at
// most 64 MiB of the weights. Stored prompts are found by this text, so a change to it loses them.
std::string identity_of(const ModelFiles& files, const LoadPlan& plan, const Device& device);

}  // namespace abyssal
