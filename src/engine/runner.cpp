#include "engine/runner.h"

#include "backend/devices.h"
#include "core/format_names.h"
#include "engine/mtp_drafter.h"
#include "engine/planner.h"

namespace abyssal {
namespace {

WeightStore load_weights(const ModelFiles& files, const ModelInfo& info, const Progress& progress) {
  require_fit(files, info);
  if (files.converted) return {files.plan, files.converted->file(), info.threads, progress};
  return {files.plan, *files.source, info.threads, progress};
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
      weights_(load_weights(files, info_, progress)),
      decoder_(files.config, weights_, {*backend_, {}}, cache_format_named(info_.cache).value(),
               capacity_of(info_)) {
  if (decoder_.draft_layer() != nullptr) drafter_ = std::make_unique<MtpDrafter>(decoder_);
}

int Runner::pages() const { return capacity_of(info_).pages; }

void Runner::run(const Batch& batch, const Decoder::LogitsSink& sink) {
  decoder_.prepare(batch);
  decoder_.read_logits(decoder_.forward(), sink);
}

void Runner::fill_cache(const Batch& batch) {
  decoder_.prepare(batch);
  decoder_.fill_cache();
}

}  // namespace abyssal
