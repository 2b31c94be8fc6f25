// The converted format: one safetensors file whose tensors are the bytes of packed weights.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/safetensors.h"
#include "checkpoint/weight_plan.h"

namespace abyssal {

constexpr const char* kConvertedFile = "model.abyssal";
constexpr const char* kPartialFile = "model.abyssal.partial";

// What comes before the weights, which follow at their planned offsets.
std::string converted_header(const WeightPlan& plan);

// The plan that a file was written to, checked against the model's table. Its offsets count from
// the start of the file.
WeightPlan read_converted_plan(const Safetensors& file, std::vector<WeightSpec> table);

}  // namespace abyssal
