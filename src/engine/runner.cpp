#include "engine/runner.h"

#include "backend/devices.h"
#include "core/error.h"
#include "core/format_names.h"
#include "engine/mtp_drafter.h"
#include "engine/planner.h"

namespace abyssal {
namespace {

std::unique_ptr<ExpertRunner> offload(Backend& backend, const ModelInfo& info,
                                      const Options& options) {
  if (info.cpu_expert_layers == 0) return {};
  return backend.offload_to(make_backend(choose_kernels(options), info.threads));
}

WeightStore load_weights(const ModelFiles& files, const ModelInfo& info, const Backend& backend,
                         const Progress& progress) {
  require_fit(files, info);
  const std::set<int> layers = cpu_expert_layers(files.config, info.cpu_expert_layers);
  const bool copies = backend.own_memory().has_value();
  const auto stays = [&](const WeightSpec& spec) {
    return !copies || is_expert_in(layers, spec, files.config);
  };
  if (files.converted) return {files.plan, files.converted->file(), info.threads, progress, stays};
  return {files.plan, *files.source, info.threads, progress, stays};
}

Placement place(const ModelConfig& config, const ModelInfo& info, Backend& backend,
                ExpertRunner* offloaded) {
  Placement placement{backend, {}};
  for (const int layer : cpu_expert_layers(config, info.cpu_expert_layers))
    placement.routed_experts[layer] = offloaded;
  return placement;
}

}  // namespace

Runner::Runner(const ModelSource& model, const Options& options, const Progress& progress)
    : Runner(model, options, make_backend(options), progress) {}

Runner::Runner(const ModelSource& model, const Options& options, std::unique_ptr<Backend> backend,
               const Progress& progress)
    : Runner(ModelFiles(model, options, ModelFiles::Need::kWeights), options, std::move(backend),
             progress) {}

Runner::Runner(ModelFiles files, const Options& options, std::unique_ptr<Backend> backend,
               const Progress& progress)
    : backend_(std::move(backend)),
      info_(plan_engine(files, options, *backend_)),
      offloaded_(offload(*backend_, info_, options)),
      weights_(load_weights(files, info_, *backend_, progress)),
      decoder_(files.config, weights_, place(files.config, info_, *backend_, offloaded_.get()),
               cache_format_named(info_.cache).value(), capacity_of(info_)) {
  weights_.finish_loading();
  if (decoder_.draft_layer() != nullptr) drafter_ = std::make_unique<MtpDrafter>(decoder_);
}

// Work that is still under way may read the weights in RAM.
Runner::~Runner() {
  try {
    backend_->synchronize();
  } catch (const Error&) {  // A device that has failed runs nothing more.
  }
}

int Runner::pages() const { return capacity_of(info_).pages; }

void Runner::run(const Batch& batch, const LogitsReader& reader) {
  decoder_.prepare(batch);
  decoder_.read_logits(decoder_.forward(), reader);
}

void Runner::fill_cache(const Batch& batch) {
  decoder_.prepare(batch);
  decoder_.fill_cache();
}

}  // namespace abyssal
