// Where a GGUF file keeps the tensors of a published checkpoint.
#pragma once

#include "checkpoint/gguf/archive.h"

namespace abyssal::gguf {

// A tensor may stack several matrices: one for each expert, or a gate and an up for each.
struct Address {
  std::string tensor;
  std::optional<int> expert = {};
  int matrices_each = 1;
  int matrix = 0;
  std::optional<int> half = {};  // Of its columns, if it joins two matrices side by side.
};

// The tensor that it names may be absent.
Address address_of(const std::string& published, const Archive& archive);
// For V4 and V4.1. `published` is the name within a layer.
bool layer_has(const Archive& archive, int layer, const char* published);

// Such as a further scale or bias, without which the model would compute something else.
void refuse_unknown_tensors(const Archive& archive);

// What ds4 puts before the names in V4's draft layer, as DeepSeek does.
constexpr const char* kOwnDraftPrefix = "mtp.0.";

}  // namespace abyssal::gguf
