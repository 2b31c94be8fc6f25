#pragma once

#include "backend/device.h"
#include "load/model_files.h"
#include "parallel/process_group.h"

namespace abyssal {

// Throws on every rank, naming the difference, unless all have the same model and options. They
// need the same kernels too, since each routes every token and all must pick the same experts.
void require_agreement(ProcessGroup& group, const ModelFiles& files, const Settings& settings,
                       const Capabilities& device);

int least_of_all(ProcessGroup& group, int value);

}  // namespace abyssal
