#pragma once

#include "core/thread_pool.h"
#include "weights/checksums.h"
#include "weights/weight_plan.h"

namespace abyssal {

// Reads one rank's shard of a weight from a converted file, and writes it to `out` as planned.
void cut_weight(const PlannedWeight& weight, const CheckedFile& file, ThreadPool& pool,
                std::byte* out);

}  // namespace abyssal
