#pragma once

#include "checkpoint/gguf/archive.h"

namespace abyssal::gguf {

// Adds the keys of DeepSeek V4's config.json to those that every architecture has.
void add_v4_config(const Archive& archive, int layers, nlohmann::json& config);
// Only those that V4.1 has too.
void add_v4_sizes(const Archive& archive, int layers, nlohmann::json& config);

}  // namespace abyssal::gguf
