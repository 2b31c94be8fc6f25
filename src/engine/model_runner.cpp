#include "engine/model_runner.h"

#include "core/error.h"
#include "engine/dspark_drafter.h"
#include "engine/mtp_drafter.h"
#include "load/agreement.h"
#include "load/devices.h"
#include "load/disk.h"
#include "load/identity.h"
#include "load/report.h"

namespace abyssal {
namespace {

Settings settings_for(const Options& options, ModelRunner::Part part) {
  const ProcessGroup* group = group_of(options);
  require(group == nullptr || !group->has_model, "these ranks already hold a model");
  require((seat_of(options).rank > 0) == (part == ModelRunner::Part::kFollow),
          "rank 0 must make the engine, and the other ranks must follow it");
  return Settings(options);
}

double head_bytes(const LoadPlan& plan) {
  const Role role = plan.config.tied_head ? Role::kEmbedding : Role::kHead;
  const auto head = std::ranges::find(plan.weights.weights, role,
                                      [](const PlannedWeight& each) { return each.spec.role; });
  return static_cast<double>(head->bytes());
}

}  // namespace

ModelRunner::ModelRunner(const ModelSource& model, const Options& options, const Progress& progress,
                         Part part) try
    : ModelRunner(model, settings_for(options, part), progress) {
} catch (const std::exception& error) {
  if (ProcessGroup* group = group_of(options); group != nullptr && !group->has_model)
    group->abandon(error.what());
}

ModelRunner::ModelRunner(const ModelSource& model, const Settings& settings,
                         const Progress& progress, std::unique_ptr<Backend> backend)
    : ranks_(settings.given.ranks),
      group_(group_of(settings.given)),
      device_(backend ? std::move(backend) : make_backend(settings)) {
  ModelFiles files(model, settings, ModelFiles::Need::kWeights);
  if (group_ != nullptr) require_agreement(*group_, files, settings, device_->capabilities());
  // Connecting takes memory, which the plan must not share out.
  communicator_ = group_ != nullptr ? device_->connect(*group_) : std::make_unique<Communicator>();
  const LoadPlan plan = plan_load(files, settings, *device_, group_);
  require_fit(plan, files, settings);
  info_ = report(plan, files, settings, *device_);
  paging_ = plan.paging;
  capacity_ = plan.capacity;
  draft_rows_ = plan.draft_rows;

  load(plan, files, settings, progress);
  dispatcher_.emplace(*decoder_, *weights_, *device_, *communicator_, group_, paging_,
                      capacity_.streamed_rows > 0 || weights_->tables() != nullptr);
  const HeadShare head{plan.config.vocab_size,
                       head_bytes(plan) / static_cast<double>(info_.memory.weights_read_per_token)};
  if (plan.config.uses_mtp())
    drafter_ = std::make_unique<MtpDrafter>(*dispatcher_, capacity_.rows, head);
  if (plan.config.uses_dspark())
    drafter_ =
        std::make_unique<DsparkDrafter>(*dispatcher_, *plan.config.dspark, capacity_.rows, head);
  // Loading may take one rank minutes more than another, which no step may.
  if (group_ != nullptr) group_->exchange("");
  if (device_->capabilities().static_shapes.warm_up) decoder_->warm_up();
  if (group_ != nullptr) group_->has_model = true;
}

void ModelRunner::load(const LoadPlan& plan, ModelFiles& files, const Settings& settings,
                       const Progress& progress) {
  std::optional<disk::Folder> prompts;  // A bad one is refused before the weights are read.
  if (settings.given.disk_cache)
    prompts.emplace(*settings.given.disk_cache, settings.disk_cache_size);
  const std::string identity = prompts ? identity_of(files, plan, *device_) : "";

  if (plan.host_expert_layers > 0)
    device_->offload_to(make_backend(choose_kernels(settings), settings.threads), plan.offload);
  const LoadSettings loading{settings.threads, progress, plan.expert_pools,
                             choose_way(plan, files, settings.threads)};
  if (files.converted) {
    weights_.emplace(plan.weights, files.converted, loading);
  } else {
    WeightSource& source = *files.source;
    if (std::ranges::any_of(plan.weights.weights, &PlannedWeight::stays_in_file))
      source_ = std::move(files.source);
    weights_.emplace(plan.weights, source, loading);
  }
  decoder_.emplace(plan.config, *weights_, Placement{*device_, communicator_.get()},
                   plan.cache_format, plan.capacity);
  weights_->finish_loading();
  if (files.converted) files.converted->file().require_unchanged();
  if (prompts) {
    const disk::Cache::Model model{identity, decoder_->caches(), plan.paging, plan.capacity.pages,
                                   caches_next_token()};
    disk_cache_ = std::make_unique<disk::Cache>(*std::move(prompts), model);
  }
}

ModelRunner::~ModelRunner() {
  if (group_ != nullptr) group_->has_model = false;
  const auto attempt = [](const auto& work) {
    try {
      work();
    } catch (const std::exception&) {  // A device or a job that has failed runs nothing more.
    }
  };
  // Work that is still under way may read the weights in RAM.
  attempt([&] { device_->synchronize(); });
  attempt([&] { dispatcher_->dismiss(); });
}

std::string ModelRunner::failure() const {
  if (group_ != nullptr) return group_->failure().value_or(dispatcher_->failure());
  return dispatcher_->failure();
}

ExpertReads ModelRunner::expert_reads() const {
  return weights_->streamed() != nullptr ? weights_->streamed()->reads() : ExpertReads();
}

void ModelRunner::run(const Batch& batch, const LogitsReader& reader) {
  dispatcher_->run(PassKind::kModel, batch, reader);
}

void ModelRunner::write_random_kv(const Batch& batch) {
  dispatcher_->run(PassKind::kRandomKv, batch);
}

void follow(const ModelSource& model, const Options& options, const Progress& progress) {
  ModelRunner(model, options, progress, ModelRunner::Part::kFollow).follow();
}

}  // namespace abyssal
