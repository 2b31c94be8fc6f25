// Settles the options and the memory of an engine before it loads anything.
#pragma once

#include <set>

#include "abyssal/info.h"
#include "backend/backend.h"
#include "engine/model_files.h"
#include "model/decoder.h"

namespace abyssal {

// Drops a draft layer that wasn't asked for if there is no room for it beside the whole context.
ModelInfo plan_engine(ModelFiles& files, const Options& options, const Backend& backend);

// The same with other ranks. All get the context and the drafting that the poorest can afford.
ModelInfo plan_together(ModelFiles& files, const Options& options, const Backend& backend,
                        Job& job);

// If the plan doesn't fit, throws an error that names an option with which it would.
void require_fit(const ModelFiles& files, const ModelInfo& info);

// How much of a weight one token's decode step multiplies with.
double share_read(const WeightSpec& spec, const ModelConfig& config);

// The first `count` layers that have experts. The draft layer is the last.
std::set<int> cpu_expert_layers(const ModelConfig& config, int count);
bool is_expert_in(const std::set<int>& layers, const WeightSpec& spec, const ModelConfig& config);

Capacity capacity_of(const ModelInfo& info);

}  // namespace abyssal
