#pragma once

#include <vector>

#include "checkpoint/weight_source.h"
#include "core/thread_pool.h"

namespace abyssal {

// Factors that bring the columns of the matrices reading one norm to a like size. The matrices are
// multiplied by them and the norm's weight is divided, so the model computes the same function.
//
// In trained models the smallest columns meet the largest activations. Sharing a block's scale with
// ordinary columns, they would be rounded to almost nothing, and their activations would swamp the
// others' int8 scale. Balancing eases both, needs no calibration data and costs nothing at run
// time.
std::vector<float> balancing_factors(const std::vector<Part>& matrices, WeightSource& source,
                                     ThreadPool& pool);

}  // namespace abyssal
