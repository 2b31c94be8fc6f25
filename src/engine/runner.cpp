#include "engine/runner.h"

#include "backend/devices.h"
#include "checkpoint/cutter.h"
#include "core/error.h"
#include "engine/mtp_drafter.h"
#include "engine/planner.h"
#include "formats/names.h"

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
  if (!files.converted) return {files.plan, *files.source, info.threads, progress, stays};
  if (files.seat.ranks == 1) return {files.plan, files.converted, info.threads, progress, stays};
  // A copy lies in the memory of this rank's NUMA node, as a shared mapping would not.
  const auto cut = [file = std::make_shared<CheckedFile>(*files.converted)](
                       const PlannedWeight& weight, ThreadPool& pool, std::byte* out) {
    cut_weight(weight, *file, pool, out);
  };
  return {files.plan, cut, info.threads, progress, stays};
}

ModelFiles open_files(const ModelSource& model, const Options& options, Runner::Part part) {
  const Job* job = job_of(options);
  require(job == nullptr || !job->has_model, "these ranks already hold a model");
  require((seat_of(options).rank > 0) == (part == Runner::Part::kFollow),
          "rank 0 must make the engine, and the other ranks must follow it");
  return {model, options, ModelFiles::Need::kWeights};
}

Placement place(const ModelConfig& config, const ModelInfo& info, Backend& backend,
                ExpertRunner* offloaded, Communicator& communicator) {
  Placement placement{backend, {}, &communicator};
  for (const int layer : cpu_expert_layers(config, info.cpu_expert_layers))
    placement.routed_experts[layer] = offloaded;
  return placement;
}

}  // namespace

Runner::Runner(const ModelSource& model, const Options& options, const Progress& progress,
               Part part)
    : Runner(model, options, in_step(job_of(options), [&] { return make_backend(options); }),
             progress, part) {}

Runner::Runner(const ModelSource& model, const Options& options, std::unique_ptr<Backend> backend,
               const Progress& progress, Part part) try
    : Runner(open_files(model, options, part), options, std::move(backend), progress) {
} catch (const std::exception& error) {
  if (Job* job = job_of(options); job != nullptr && !job->has_model) job->abandon(error.what());
}

Runner::Runner(ModelFiles files, const Options& options, std::unique_ptr<Backend> backend,
               const Progress& progress)
    : ranks_(options.ranks),
      job_(job_of(options)),
      backend_(std::move(backend)),
      info_(job_ != nullptr ? plan_together(files, options, *backend_, *job_)
                            : plan_engine(files, options, *backend_)),
      communicator_(job_ != nullptr ? backend_->connect(*job_) : std::make_unique<Communicator>()),
      offloaded_(offload(*backend_, info_, options)),
      weights_(load_weights(files, info_, *backend_, progress)),
      decoder_(files.config, weights_,
               place(files.config, info_, *backend_, offloaded_.get(), *communicator_),
               cache_format_named(info_.cache).value(), capacity_of(info_)) {
  weights_.finish_loading();
  if (files.converted) files.converted->file().require_unchanged();
  if (decoder_.draft_layer() != nullptr) drafter_ = std::make_unique<MtpDrafter>(dispatcher_);
  // Loading may take one rank minutes more than another, which no step may.
  if (job_ != nullptr) job_->exchange("");
  if (backend_->static_shapes().warm_up) decoder_.warm_up();
  if (job_ != nullptr) job_->has_model = true;
}

Runner::~Runner() {
  if (job_ != nullptr) job_->has_model = false;
  const auto attempt = [](const auto& work) {
    try {
      work();
    } catch (const std::exception&) {  // A device or a job that has failed runs nothing more.
    }
  };
  // Work that is still under way may read the weights in RAM.
  attempt([&] { backend_->synchronize(); });
  attempt([&] { dispatcher_.dismiss(); });
}

std::string Runner::failure() const {
  if (job_ != nullptr) return job_->failure().value_or("");
  return dispatcher_.failure();
}

int Runner::pages() const { return capacity_of(info_).pages; }

void Runner::run(const Batch& batch, const LogitsReader& reader) {
  dispatcher_.run(Dispatcher::Task::kModel, batch, reader);
}

void Runner::fill_cache(const Batch& batch) {
  dispatcher_.run(Dispatcher::Task::kFillCache, batch);
}

void follow(const ModelSource& model, const Options& options, const Progress& progress) {
  Runner(model, options, progress, Runner::Part::kFollow).follow();
}

}  // namespace abyssal
