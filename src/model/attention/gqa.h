// Grouped-query attention, as in Llama and Qwen.
#pragma once

#include "model/config.h"

namespace abyssal {

std::shared_ptr<const AttentionKind> read_gqa(const Fields& fields, const ModelConfig& model);
// With biases on queries, keys and values.
std::shared_ptr<const AttentionKind> read_qwen2_gqa(const Fields& fields, const ModelConfig& model);
// With norms on queries and keys.
std::shared_ptr<const AttentionKind> read_qwen3_gqa(const Fields& fields, const ModelConfig& model);

}  // namespace abyssal
