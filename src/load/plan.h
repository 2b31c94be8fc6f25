// Decides where each weight lives and how long the context is, before any weight is read. `info`,
// the fit check and the loader all read this one plan.
#pragma once

#include "abyssal/info.h"
#include "load/model_files.h"
#include "load/ram_budget.h"
#include "model/decoder.h"
#include "weights/expert_pools.h"

namespace abyssal {

// What takes more memory than there is.
enum class Shortfall : uint8_t { kHostExperts, kKvCache, kDeviceExperts, kWeights };

struct LoadPlan {
  ModelConfig config;        // This rank's shard of the model.
  WeightPlan weights;        // Each with its residence.
  ExpertPools expert_pools;  // For those that are streamed.
  CacheFormat cache_format = CacheFormat::kF32;
  int host_expert_layers = 0;  // Beside a GPU, the first so many with experts leave them in RAM.
  OffloadPlan offload;
  int draft_tokens = 0;
  int lookup_tokens = 0;
  int draft_rows = 0;  // In a step, for all its sequences together.
  DraftLayerUse draft_layer = DraftLayerUse::kNone;
  int max_context = 0;
  Paging paging;
  Capacity capacity;
  MemoryPlan memory;
  int64_t host_needed = 0;  // Beside a GPU.
  RamBudget ram;
  std::optional<Shortfall> shortfall;
};

// Throws if the device lacks a weight format or an operation that the model needs. A draft layer
// that wasn't asked for is left out if there is no room for it beside the whole context.
// Routed experts stay on disk only if the model doesn't fit otherwise. The ranks of a group all get
// the context, the drafting and the steps that the poorest can afford.
LoadPlan plan_load(const ModelFiles& files, const Settings& settings, const Device& device,
                   ProcessGroup* group = nullptr);

// BF16 is what these models were trained to hold. Those published with more bits keep them.
CacheFormat choose_cache_format(const Settings& settings, const WeightPlan& weights);

}  // namespace abyssal
