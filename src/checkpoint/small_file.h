#pragma once

#include <string>

#include "core/file.h"

namespace abyssal {

// For configs, indexes, tokenizers and safetensors headers.
constexpr int64_t kMaxSmallFileBytes = int64_t{64} << 20;

std::string read_small_file(const File& file);

// Throws if the file is what Git leaves in place of a large file that it didn't download.
void refuse_lfs_pointer(const File& file);

}  // namespace abyssal
