// The converted format: one safetensors file whose tensors are the bytes of packed weights.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/safetensors.h"
#include "checkpoint/storage.h"
#include "weights/weight_plan.h"

namespace abyssal {

// The checksums follow it, and then the weights at their planned offsets.
std::string converted_header(const WeightPlan& plan);
int64_t checksums_bytes(const WeightPlan& plan);

bool has_checksums(const Safetensors& file);

// The plan that a file was written to, checked against the model's table.
WeightPlan read_converted_plan(const Safetensors& file, std::vector<WeightSpec> table);

}  // namespace abyssal
