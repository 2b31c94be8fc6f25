#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "abyssal/ranks.h"
#include "checkpoint/config.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/weight_plan.h"

namespace abyssal {

namespace gguf {
class Archive;
}

// A model whose files have been found and checked, and whose weights haven't been read yet.
struct ModelFiles {
  enum class Need : uint8_t { kConfig, kWeights };

  ModelFiles(const ModelSource& model, const Options& options, Need need);
  ModelFiles(const ModelSource& model, const Options& options, Need need, const Seat& seat);

  void drop_draft_layer(const char* reason);
  void widen_transposes();  // To float32, for a back end that lacks q8t.
  // This rank's plan with other weights. It needs `source`.
  WeightPlan plan_as(WeightFormat format) const;

  std::optional<std::filesystem::path> folder;  // A shape has none.
  std::string config_text;
  const gguf::Archive* archive = nullptr;  // Of `source`, if it is GGUF. There is then no folder.
  Seat seat;
  std::string draft_layer = "used";  // As in ModelInfo.
  ModelConfig whole_config;
  WeightPlan whole_plan;
  // Of this rank's portion.
  ModelConfig config;
  WeightPlan plan;
  // Exactly one of these is set.
  std::unique_ptr<WeightSource> source;
  std::shared_ptr<const Safetensors> converted;

 private:
  void read_configs(const std::filesystem::path& path, Need need, std::optional<double> beta_fast);
  void read_gguf(const std::filesystem::path& first_shard, Need need,
                 std::optional<double> beta_fast);
  void plan_with_draft_layer(bool required);
  void make_plan();

  std::optional<WeightFormat> wanted_;
  Portion portion_;
  bool widens_transposes_ = false;
};

}  // namespace abyssal
