// Settles the options and the memory of an engine before it loads anything.
#pragma once

#include "abyssal/info.h"
#include "backend/backend.h"
#include "engine/model_files.h"
#include "model/decoder.h"

namespace abyssal {

// Drops a draft layer that wasn't asked for if the model doesn't fit with it.
ModelInfo plan_engine(ModelFiles& files, const Options& options, const Backend& backend);

// If the plan doesn't fit, throws an error that names an option with which it would.
void require_fit(const ModelFiles& files, const ModelInfo& info);

Capacity capacity_of(const ModelInfo& info);

}  // namespace abyssal
