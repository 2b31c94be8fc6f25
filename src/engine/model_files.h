#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "abyssal/options.h"
#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weight_plan.h"

namespace abyssal {

// A model whose files have been found and checked, and whose weights haven't been read yet.
struct ModelFiles {
  enum class Need : uint8_t { kConfig, kWeights };

  ModelFiles(const ModelSource& model, const Options& options, Need need);

  void drop_draft_layer();

  std::optional<std::filesystem::path> folder;  // A shape has none.
  std::string config_text;
  ModelConfig config;
  WeightPlan plan;
  // Exactly one of these is set.
  std::unique_ptr<WeightSource> source;
  std::unique_ptr<Safetensors> converted;

 private:
  void read_configs(const std::filesystem::path& path);
  void plan_with_draft_layer(bool required);
  void make_plan();

  std::optional<WeightFormat> wanted_;
};

}  // namespace abyssal
