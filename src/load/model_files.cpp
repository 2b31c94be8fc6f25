#include "load/model_files.h"

#include <algorithm>

#include "checkpoint/checkpoint.h"
#include "checkpoint/gguf/naming.h"
#include "checkpoint/gguf/side_files.h"
#include "checkpoint/mismatch.h"
#include "checkpoint/quantization_scheme.h"
#include "checkpoint/random_source.h"
#include "checkpoint/small_file.h"
#include "core/error.h"
#include "formats/names.h"
#include "load/stop_tokens.h"
#include "model/shapes.h"
#include "model/weight_table.h"
#include "weights/converted.h"

namespace abyssal {

namespace fs = std::filesystem;

ModelFiles::ModelFiles(const ModelSource& model, const Settings& settings, Need need) {
  const int drafts = settings.draft_tokens.value_or(0);
  if (const auto* shape = std::get_if<Shape>(&model)) {
    config_text = shape_config(*shape, drafts > 0);
    config = parse_config(config_text, shape->name, settings.families);
  } else {
    read_configs(std::get<fs::path>(model), settings, need);
  }
  require(!settings.yarn_beta_fast || archive != nullptr,
          "yarn_beta_fast is only for GGUF files: other models have it in config.json");
  require(drafts == 0 || config.draft_layer, "draft_tokens is ", drafts,
          ", but drafting needs a draft layer and this model ",
          config.dspark ? "has no DSpark that can run" : "has none (num_nextn_predict_layers)");
  require(drafts <= most_drafts(), "draft_tokens must be from 0 to ", most_drafts(),
          " for this model, not ", drafts);

  if (folder && is_present(*folder / kConvertedFile)) {
    converted = std::make_shared<Safetensors>(*folder / kConvertedFile);
  } else if (folder && need == Need::kWeights) {
    if (!config.engram.layers.empty()) classify_tokens(settings);
    source = std::make_unique<Checkpoint>(*folder, config.storage, token_classes);
  } else if (!source) {
    source = std::make_unique<RandomSource>(config.storage, config.layers());
  }
  if (config.draft_layer && settings.draft_tokens != 0) {
    plan_with_draft_layer(settings);
  } else {
    using enum DraftLayerUse;
    plan_without_draft_layer(settings, config.draft_layer ? kOff : config.dspark ? kAbsent : kNone);
  }
  if (converted) {
    require(!settings.weights || name_of(*settings.weights) == weights.label,
            converted->file().name(), " was converted to ", weights.label, " weights; for ",
            settings.given.weights, ", use the original model");
  }
  if (folder && need == Need::kWeights) {
    if (const std::optional<Token> eos = tokenizer_eos(*folder); eos && *eos < config.vocab_size)
      config.stop_tokens.insert(*eos);
  }
}

WeightPlan ModelFiles::plan(const ModelConfig& whole, std::optional<WeightFormat> wanted) const {
  return converted ? read_converted_plan(*converted, weight_table(whole))
                   : plan_weights(weight_table(whole), *source, wanted);
}

bool ModelFiles::has_tokenizer() const {
  if (archive != nullptr) return archive->keys().contains("tokenizer.ggml.tokens");
  return folder &&
         (is_present(*folder / "tokenizer.json") || is_present(*folder / "tiktoken.model"));
}

std::optional<fs::path> ModelFiles::sample_file() const {
  if (converted) return converted->file().path();
  std::vector<std::pair<uintmax_t, fs::path>> by_size;
  if (archive != nullptr) {
    for (const File& file : archive->files()) by_size.emplace_back(file.size(), file.path());
  }
  std::error_code error;
  for (const fs::path& path : fs::directory_iterator(folder.value_or(""), error)) {
    const uintmax_t size = path.extension() == ".safetensors" ? fs::file_size(path, error) : 0;
    if (!error && size > 0) by_size.emplace_back(size, path);
  }
  if (by_size.empty()) return {};
  std::ranges::sort(by_size);
  // The very largest hold Engram's tables, which are never all in the page cache.
  return by_size[config.engram.layers.empty() ? by_size.size() - 1 : by_size.size() / 2].second;
}

void ModelFiles::classify_tokens(const Settings& settings) {
  const std::string name = quote(folder->string());
  require(has_tokenizer(), name,
          " has no tokenizer.json, from which Engram's classes of tokens come");
  require(settings.given.token_classes != nullptr,
          "Engram's classes of tokens come from the tokenizer of ", name,
          ": use a GGUF file or the folder that `abyssal convert` makes, or set "
          "Options::token_classes");
  token_classes = settings.given.token_classes(*folder);
  const int count = token_classes.empty() ? 0 : std::ranges::max(token_classes) + 1;
  const EngramConfig& engram = config.engram;
  require(count == engram.classes && std::ssize(token_classes) <= config.vocab_size,
          "the tokenizer of ", name, " has ", token_classes.size(), " tokens in ", count,
          " classes, but Engram was trained on up to ", config.vocab_size, " in ", engram.classes,
          " (engram_compressed_vocab_size): use the model's own tokenizer.json");
  token_classes.resize(config.vocab_size);  // Any others only pad the vocabulary.
}

void ModelFiles::plan_without_draft_layer(const Settings& settings, DraftLayerUse reason) {
  draft_layer = reason;
  config.draft_layer = false;
  weights = plan(config, settings.weights);
}

// Many configs declare one that their files lack: transformers drops it when it saves a model.
void ModelFiles::plan_with_draft_layer(const Settings& settings) {
  try {
    weights = plan(config, settings.weights);
  } catch (const TensorMismatch& error) {
    plan_without_draft_layer(settings,
                             DraftLayerUse::kAbsent);  // Throws if the fault lies elsewhere.
    require(!settings.draft_tokens, "drafting needs the draft layer, but ", error.what());
  } catch (const Error& error) {
    plan_without_draft_layer(settings, DraftLayerUse::kAbsent);
    fail(error.what(), ". Only the draft layer needs that, and draft_tokens=0 does without it");
  }
}

void ModelFiles::read_gguf(const fs::path& first_shard, const Settings& settings, Need need) {
  auto file = std::make_unique<gguf::Source>(first_shard);
  archive = &file->archive();
  config_text = gguf::config_file(*file, need == Need::kWeights, settings.yarn_beta_fast);
  source = std::move(file);
  const std::string origin = "the config that " + archive->name() + " amounts to";
  config = parse_config(config_text, origin, settings.families);
  apply_generation_config(gguf::generation_config_file(*archive), origin, config);
}

void ModelFiles::read_configs(const fs::path& path, const Settings& settings, Need need) {
  require(is_present(path), "there is no file or folder ", quote(path.string()));
  if (const auto first_shard = gguf::locate(path)) return read_gguf(*first_shard, settings, need);
  std::error_code ignored;
  const bool is_folder = is_directory(path, ignored);
  folder = is_folder ? path : path.has_parent_path() ? path.parent_path() : ".";
  require(!is_present(*folder / kPartialFile) || is_present(*folder / kConvertedFile),
          quote(folder->string()), " holds an unfinished conversion (", kPartialFile,
          "): run the same convert again to resume it");

  // Any JSON file may be the config, unless it lies beside one that has the usual name.
  const fs::path usual = *folder / "config.json";
  const File file(!is_folder && path.extension() == ".json" && !is_present(usual) ? path : usual);
  config_text = read_small_file(file);
  config = parse_config(config_text, file.name(), settings.families);
  refuse_marked_folder(*folder);
  if (const fs::path generation = *folder / "generation_config.json"; is_present(generation)) {
    const File defaults(generation);
    apply_generation_config(read_small_file(defaults), defaults.name(), config);
  }
}

}  // namespace abyssal
