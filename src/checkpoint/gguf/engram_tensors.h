// Those of Engram's weights that are no plain tensor in a GGUF file.
#pragma once

#include "checkpoint/gguf/archive.h"
#include "checkpoint/weight_source.h"

namespace abyssal::gguf {

// The classes of tokens, which a key holds, and ones for a factor that was folded into another.
std::optional<std::vector<float>> implied_engram_values(const Archive& archive, const Part& part);

std::unique_ptr<RowReader> open_engram_table(const Archive& archive, const Part& part);

// Whether its I8 are rows of RowType::kFp8.
bool is_fp8_table(const Archive& archive, const std::string& tensor);

}  // namespace abyssal::gguf
