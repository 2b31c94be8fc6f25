#pragma once

#include "core/read_buffer.h"
#include "load/plan.h"

namespace abyssal {

// In bytes a second, from about 100 MB of direct reads.
double measure_disk(const File& file, int threads);

// How to read the weights that are loaded at the start.
ReadBuffer::Way choose_way(const LoadPlan& plan, const ModelFiles& files, int threads);

}  // namespace abyssal
