#pragma once

#include <filesystem>
#include <memory>
#include <optional>

#include "checkpoint/safetensors.h"
#include "load/settings.h"
#include "weights/weight_plan.h"

namespace abyssal {

namespace gguf {
class Archive;
}

// As ModelInfo::draft_layer.
enum class DraftLayerUse : uint8_t { kUsed, kNone, kOff, kAbsent, kNoRoom };

// A whole model whose files have been found and checked, and whose weights haven't been read yet.
struct ModelFiles {
  enum class Need : uint8_t { kConfig, kWeights };

  ModelFiles(const ModelSource& model, const Settings& settings, Need need);

  // The weights of `config`, or of that config less its draft layer. Converted ones keep their
  // format, as do all without a `wanted` one.
  WeightPlan plan(const ModelConfig& whole, std::optional<WeightFormat> wanted) const;

  int most_drafts() const { return config.dspark ? config.dspark->block : kMaxMtpDrafts; }
  bool is_shape() const { return !folder && archive == nullptr; }
  bool has_tokenizer() const;
  // A large one with weights, whether or not it has been opened. None if there is only a config.
  std::optional<std::filesystem::path> sample_file() const;

  std::optional<std::filesystem::path> folder;  // A shape has none.
  std::string config_text;
  const gguf::Archive* archive = nullptr;  // Of `source`, if it is GGUF. There is then no folder.
  ModelConfig config;                      // With a draft layer only if that is kUsed.
  DraftLayerUse draft_layer = DraftLayerUse::kUsed;
  WeightPlan weights;                  // In the settings' format.
  std::vector<int32_t> token_classes;  // Engram's, if they are not in the weights' files.
  // Exactly one of these is set.
  std::unique_ptr<WeightSource> source;
  std::shared_ptr<const Safetensors> converted;

 private:
  void read_configs(const std::filesystem::path& path, const Settings& settings, Need need);
  void read_gguf(const std::filesystem::path& first_shard, const Settings& settings, Need need);
  void classify_tokens(const Settings& settings);
  void plan_with_draft_layer(const Settings& settings);
  void plan_without_draft_layer(const Settings& settings, DraftLayerUse reason);
};

}  // namespace abyssal
