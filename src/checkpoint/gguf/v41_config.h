#pragma once

#include "checkpoint/gguf/archive.h"

namespace abyssal::gguf {

// Adds the keys of DeepSeek V4.1's text_config to those that every architecture has.
void add_v41_config(const Archive& archive, int layers, nlohmann::json& config);

// All of them, from the config.json that such a file holds.
nlohmann::json v41_config_of_ds4(const Archive& archive);

}  // namespace abyssal::gguf
