#pragma once

#include <filesystem>

#include "abyssal/options.h"

namespace abyssal {

/// Packs a model in `options.weights` into the folder `out`, which then loads by mapping. Its
/// config and tokenizer files go with it. Memory use is one tensor. After an interruption the
/// folder does not load, and the same call resumes. `progress` counts bytes written.
void convert(const ModelSource& model, const std::filesystem::path& out, const Options& options,
             const Progress& progress = {});

}  // namespace abyssal
