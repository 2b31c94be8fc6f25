// Readers of the experts' keys, for Family::read_layers.
#pragma once

#include "model/config.h"

namespace abyssal {

// Routed and shared experts, after some dense layers: DeepSeek V2 to V3.2, Kimi and GLM.
void read_moe(const Fields& fields, ModelConfig& config);

// DeepSeek V4: experts in every layer, the first of which may route by token id.
void read_v4_experts(const Fields& fields, ModelConfig& config);

}  // namespace abyssal
