// What DeepSeek V4 and V4.1 have beside their attention: experts, streams, Engram and DSpark.
#pragma once

#include "model/config.h"

namespace abyssal {

void read_v4_layers(const Fields& fields, ModelConfig& config);
void read_v41_layers(const Fields& fields, ModelConfig& config);

// A rising list of layers. Any past the last are left out, so that a model can be cut short.
std::vector<int> read_layer_ids(const Fields& fields, const std::string& key, int layers);

}  // namespace abyssal
