#pragma once

#include "checkpoint/checksums.h"
#include "checkpoint/weight_plan.h"
#include "core/thread_pool.h"

namespace abyssal {

// Reads one rank's cutout of a weight from a converted file, and writes it to `out` as planned.
void cut_weight(const PlannedWeight& weight, const CheckedFile& file, ThreadPool& pool,
                std::byte* out);

}  // namespace abyssal
