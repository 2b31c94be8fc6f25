// What a GGUF file leaves out, but its publisher has said of the model that it was made from.
#pragma once

#include "checkpoint/gguf/archive.h"

namespace abyssal::gguf {

// Whether the model's name, its base model's or the file's has these words, given in lower case.
bool is_named(const Archive& archive, std::string_view words);

// In the keys of generation_config.json. Empty for a family that we don't know.
nlohmann::json advised_sampling(const Archive& archive);

// YaRN's beta_fast, for a file without that key. None if the file may be of models that differ in
// it.
std::optional<int> published_beta_fast(const Archive& archive);

}  // namespace abyssal::gguf
