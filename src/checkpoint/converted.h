// The converted format: one safetensors file whose tensors are the bytes of packed weights.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/safetensors.h"
#include "checkpoint/weight_plan.h"

namespace abyssal {

constexpr const char* kConvertedFile = "model.abyssal";
constexpr const char* kPartialFile = "model.abyssal.partial";

// The checksums follow it, and then the weights at their planned offsets.
std::string converted_header(const WeightPlan& plan);
int64_t checksums_bytes(const WeightPlan& plan);

bool has_checksums(const Safetensors& file);

// The plan that a file was written to, checked against the model's table. Its offsets count from
// the start of the file.
WeightPlan read_converted_plan(const Safetensors& file, std::vector<WeightSpec> table);

}  // namespace abyssal
