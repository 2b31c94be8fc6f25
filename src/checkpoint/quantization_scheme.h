// Which quantisation a folder of safetensors has. A setting that we can't honour is refused.
#pragma once

#include <filesystem>

#include "checkpoint/json.h"
#include "checkpoint/storage.h"

namespace abyssal {

// From one level of config.json. What an earlier call found must not be contradicted.
void read_quantization(const Fields& config, StorageConfig& storage);

// Some schemes leave no trace in config.json, but add tensors. `names` holds each in double quotes.
void refuse_marked_tensors(std::string_view names, const std::string& origin);

// The same by the small files in a folder, with no shard opened.
void refuse_marked_folder(const std::filesystem::path& folder);

}  // namespace abyssal
