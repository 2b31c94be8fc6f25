#pragma once

#include "core/thread_pool.h"
#include "weights/weight_plan.h"

namespace abyssal {

// Reads a weight a few rows at a time and writes it to `out` as planned. A weight that is already
// in the planned format keeps its codes and scales.
void pack_weight(const PlannedWeight& weight, WeightSource& source, ThreadPool& pool,
                 std::byte* out);

// Throws unless all are whole numbers from 0 to below `bound`.
void check_indices(const std::string& table, std::span<const float> values, int columns, int bound);

}  // namespace abyssal
