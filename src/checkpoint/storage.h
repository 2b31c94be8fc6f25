#pragma once

#include <string>

#include "formats/traits.h"

namespace abyssal {

// What `convert` writes, and its name until it is finished.
constexpr const char* kConvertedFile = "model.abyssal";
constexpr const char* kPartialFile = "model.abyssal.partial";

// How the config says its tensors are stored. Each tensor's own type has the last word.
struct StorageConfig {
  WeightFormat floats = WeightFormat::kBf16;
  int fp8_block_rows = 0;  // 0: no FP8.
  int fp8_block_columns = 0;
  std::string fp8_scale_ending = "_scale_inv";  // Under either name, a scale multiplies.
  int int4_group = 0;                           // 0: no INT4.
  bool fp4_experts = false;
  std::string tensor_prefix;
};

}  // namespace abyssal
