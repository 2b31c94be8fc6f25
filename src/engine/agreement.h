#pragma once

#include "backend/backend.h"
#include "engine/model_files.h"
#include "parallel/job.h"

namespace abyssal {

// Throws on every rank, naming the difference, unless all have the same model and options. They
// need the same kernels too, since each routes every token and all must pick the same experts.
void require_agreement(Job& job, const ModelFiles& files, const Options& options,
                       const Backend& backend);

int least_of_all(Job& job, int value);

}  // namespace abyssal
