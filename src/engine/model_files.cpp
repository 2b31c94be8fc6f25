#include "engine/model_files.h"

#include "checkpoint/checkpoint.h"
#include "checkpoint/converted.h"
#include "checkpoint/gguf/naming.h"
#include "checkpoint/gguf/side_files.h"
#include "checkpoint/mismatch.h"
#include "checkpoint/quantization_scheme.h"
#include "checkpoint/random_source.h"
#include "checkpoint/shapes.h"
#include "checkpoint/small_file.h"
#include "core/error.h"
#include "engine/drafter.h"
#include "formats/names.h"
#include "model/partition.h"
#include "model/weight_table.h"
#include "parallel/job.h"

namespace abyssal {
namespace {

namespace fs = std::filesystem;

std::optional<WeightFormat> wanted_format(const std::string& option) {
  if (option == "auto") return std::nullopt;
  const std::optional<WeightFormat> format = weight_format_named(option);
  // FP16 is kept where it is published, but narrowing to it could overflow.
  require(format && format != WeightFormat::kF16 && is_rounded_to(*format),
          "weights must be auto, f32, bf16, fp8, q8 or q4, not ", quote(option));
  return format;
}

}  // namespace

ModelFiles::ModelFiles(const ModelSource& model, const Options& options, Need need)
    : ModelFiles(model, options, need, seat_of(options)) {}

ModelFiles::ModelFiles(const ModelSource& model, const Options& options, Need need,
                       const Seat& seat)
    : seat(seat),
      wanted_(wanted_format(options.weights)),
      portion_{seat.rank, seat.ranks, options.expert_split == "expert"} {
  require(portion_.whole_experts || options.expert_split == "width",
          "expert_split must be width or expert, not ", quote(options.expert_split));
  const int drafts = options.draft_tokens.value_or(0);
  require(drafts >= 0 && drafts <= kMaxDrafts, "draft_tokens must be from 0 to ", kMaxDrafts,
          ", not ", drafts);
  const std::optional<double> beta_fast = options.yarn_beta_fast;
  require(!beta_fast || (*beta_fast > 0 && *beta_fast <= 1e6),
          "yarn_beta_fast must be above 0 and at most 1000000, not ", beta_fast.value_or(0));
  if (const auto* shape = std::get_if<Shape>(&model)) {
    config_text = shape_config(*shape, drafts > 0);
    whole_config = parse_config(config_text, shape->name);
  } else {
    read_configs(std::get<fs::path>(model), need, beta_fast);
  }
  require(!beta_fast || archive != nullptr,
          "yarn_beta_fast is only for GGUF files: other models have it in config.json");
  require(drafts == 0 || whole_config.draft_layer, "draft_tokens is ", drafts,
          ", but drafting needs a draft layer and this model has none (num_nextn_predict_layers)");

  if (folder && is_present(*folder / kConvertedFile)) {
    converted = std::make_shared<Safetensors>(*folder / kConvertedFile);
  } else if (folder && need == Need::kWeights) {
    source = std::make_unique<Checkpoint>(*folder, whole_config.storage);
  } else if (!source) {
    source = std::make_unique<RandomSource>(whole_config);
  }
  if (whole_config.draft_layer && options.draft_tokens != 0) {
    plan_with_draft_layer(drafts > 0);
  } else {
    drop_draft_layer(whole_config.draft_layer ? "off" : "none");
  }
  if (converted) {
    require(!wanted_ || options.weights == plan.label, converted->file().name(),
            " was converted to ", plan.label, " weights; for ", options.weights,
            ", use the original model");
  }
}

void ModelFiles::make_plan() {
  whole_plan = converted ? read_converted_plan(*converted, weight_table(whole_config))
                         : plan_weights(weight_table(whole_config), *source, wanted_);
  config = narrowed(whole_config, portion_);
  plan = portion_.ranks > 1 ? cut_out(whole_plan, whole_config, portion_) : whole_plan;
  if (widens_transposes_) plan.widen(WeightFormat::kQ8T);
}

void ModelFiles::widen_transposes() {
  widens_transposes_ = true;
  make_plan();
}

WeightPlan ModelFiles::plan_as(WeightFormat format) const {
  return cut_out(plan_weights(weight_table(whole_config), *source, format), whole_config, portion_);
}

void ModelFiles::drop_draft_layer(const char* reason) {
  draft_layer = reason;
  whole_config.draft_layer = false;
  make_plan();
}

// Many configs declare one that their files lack: transformers drops it when it saves a model.
void ModelFiles::plan_with_draft_layer(bool required) {
  try {
    make_plan();
  } catch (const TensorMismatch& error) {
    drop_draft_layer("absent");  // Throws if the fault lies elsewhere.
    require(!required, "drafting needs the draft layer, but ", error.what());
  } catch (const Error& error) {
    drop_draft_layer("absent");
    fail(error.what(), ". Only the draft layer needs that, and draft_tokens=0 does without it");
  }
}

void ModelFiles::read_gguf(const fs::path& first_shard, Need need,
                           std::optional<double> beta_fast) {
  auto file = std::make_unique<gguf::Source>(first_shard);
  archive = &file->archive();
  config_text = gguf::config_file(*file, need == Need::kWeights, beta_fast);
  source = std::move(file);
  const std::string origin = "the config that " + archive->name() + " amounts to";
  whole_config = parse_config(config_text, origin);
  apply_generation_config(gguf::generation_config_file(*archive), origin, whole_config);
}

void ModelFiles::read_configs(const fs::path& path, Need need, std::optional<double> beta_fast) {
  require(is_present(path), "there is no file or folder ", quote(path.string()));
  if (const auto first_shard = gguf::locate(path)) return read_gguf(*first_shard, need, beta_fast);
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
  whole_config = parse_config(config_text, file.name());
  refuse_marked_folder(*folder);
  if (const fs::path generation = *folder / "generation_config.json"; is_present(generation)) {
    const File defaults(generation);
    apply_generation_config(read_small_file(defaults), defaults.name(), whole_config);
  }
}

}  // namespace abyssal
