#pragma once

#include "weights/weight_reader.h"

namespace abyssal {

// Packs weights from a source, which must outlive their readers. One that is already in the planned
// format keeps its codes and scales.
OpenWeight packing_from(WeightSource& source);

// Throws unless all are whole numbers from 0 to below `bound`.
void check_indices(const std::string& table, std::span<const float> values, int columns, int bound);

}  // namespace abyssal
