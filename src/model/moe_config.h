// Readers for Family::read_layers.
#pragma once

#include "model/config.h"

namespace abyssal {

// Routed and shared experts, after some dense layers: DeepSeek V2 to V3.2, Kimi and GLM.
void read_moe(const Fields& fields, ModelConfig& config);

// DeepSeek V4: experts in every layer, the first of which route by token id, and hyper-connections.
void read_v4_layers(const Fields& fields, ModelConfig& config);

}  // namespace abyssal
