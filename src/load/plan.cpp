#include "load/plan.h"

#include <algorithm>

#include "core/error.h"
#include "core/system.h"
#include "formats/names.h"
#include "load/agreement.h"
#include "model/sharding.h"

namespace abyssal {
namespace {

// The context shrinks to fit memory unasked, but not below this.
constexpr int kLeastAutomaticContext = 2048;
// On a GPU, up to this much context comes before experts, and more comes after all of them.
constexpr int kContextBeforeExperts = 32768;
// The prefix cache keeps its windows in the sliding pages that running sequences leave free.
constexpr int kLeastCachedSequences = 16;

class Planner {
 public:
  Planner(const ModelFiles& files, const Settings& settings, const Device& device, bool has_room)
      : files_(files), settings_(settings), device_(device), own_memory_(device.own_memory()) {
    shard_model(has_room);
    plan_caches();
    place_weights();
    shrink_context_to_fit();
    require_formats();
  }

  LoadPlan take() { return std::move(plan_); }
  const LoadPlan& plan() const { return plan_; }

  // Whether all that was asked for fits, and a modest context if none was.
  bool is_roomy() const {
    return plan_.max_context >= modest_context() && fits_easily() &&
           plan_.memory.host_weights <= plan_.memory.host_available;
  }

  void set_context(int context) {
    const int pages = ceil_div(context, plan_.paging.page_tokens);
    const int tokens = pages * plan_.paging.page_tokens;
    const int decode_rows = settings_.max_sequences * (1 + plan_.draft_tokens);
    const int rows = std::min(settings_.prefill_chunk + decode_rows, tokens);
    const int sequences =
        std::max(settings_.max_sequences, settings_.given.prefix_cache ? kLeastCachedSequences : 0);
    const int sliding = sliding_pages_for(plan_.paging, sequences, settings_.prefill_chunk);
    plan_.max_context = context;
    plan_.capacity = {rows, pages, std::min(sliding, pages)};

    MemoryPlan& memory = plan_.memory;
    memory.cache_windows = sliding_page_bytes_ * plan_.capacity.sliding_pages;
    memory.cache = page_bytes_ * pages + memory.cache_windows;
    memory.scratch = activation_bytes(plan_.config, rows) +
                     device_.scratch_bytes(limits_of(plan_.config, rows, tokens));
    memory.total = memory.weights + memory.cache + memory.scratch;
    plan_.shortfall = find_shortfall();
  }

 private:
  void shard_model(bool has_room) {
    ModelConfig whole = files_.config;
    whole.draft_layer &= has_room;
    plan_.draft_layer = has_room ? files_.draft_layer : DraftLayerUse::kNoRoom;
    plan_.draft_tokens = whole.draft_layer ? settings_.draft_tokens.value_or(kMaxDrafts) : 0;
    plan_.config = shard_config(whole, settings_.shard);
    plan_.weights = shard_weights(has_room ? files_.weights : files_.plan(whole, settings_.weights),
                                  whole, settings_.shard);
    if (!device_.capabilities().multiplies(WeightFormat::kQ8T))
      plan_.weights.widen(WeightFormat::kQ8T);

    for (const std::string_view operation : operations_needed(whole)) {
      require(device_.capabilities().has(operation), "device ", settings_.given.device,
              " has no operation ", quote(operation), ", which a ", whole.model_type,
              " model needs", settings_.is_on_cpu() ? "" : ": use device=cpu");
    }
  }

  void plan_caches() {
    plan_.cache_format = choose_cache_format(settings_, plan_.weights);
    for (int layer = 0; layer < plan_.config.all_layers(); ++layer) {
      for (const RecordSpec& cache : plan_.config.attention->caches(layer, plan_.cache_format)) {
        (cache.window > 0 ? sliding_page_bytes_ : page_bytes_) +=
            device_.record_bytes(cache) * cache.page_records();
      }
    }
    plan_.paging = paging_of(plan_.config);
    plan_.memory.cache_per_token = ceil_div(page_bytes_, plan_.paging.page_tokens);
  }

  void place_weights() {
    using enum Settings::Experts;
    const bool offloads = device_.capabilities().offloads;
    require(own_memory_ || settings_.experts != kGpu, "experts=gpu needs device=cuda");
    require(!own_memory_ || offloads || settings_.experts != kCpu, "experts=cpu needs device=cuda");
    for (PlannedWeight& weight : plan_.weights.weights)
      weight.residence = own_memory_ ? Residence::kDevice : in_ram();
    plan_.memory.weights = plan_.weights.bytes;
    plan_.memory.available = own_memory_ ? *own_memory_ : own_ram();
    if (!offloads) return;

    plan_.memory.host_available = own_ram();
    if (settings_.experts == kGpu) return;
    const bool all = settings_.experts == kCpu ||
                     std::ranges::any_of(plan_.weights.weights, [&](const PlannedWeight& weight) {
                       return weight.spec.role == Role::kRoutedExpert && !runs(weight);
                     });
    for (int layer = 0; layer < plan_.config.all_layers(); ++layer) {
      if (!plan_.config.is_moe(layer)) continue;
      set_context(modest_context());
      if (!all && fits_easily()) return;
      leave_experts_in_ram(layer);
    }
  }

  void leave_experts_in_ram(int layer) {
    plan_.host_expert_layers += 1;
    for (PlannedWeight& weight : plan_.weights.weights) {
      if (weight.spec.role != Role::kRoutedExpert || weight.spec.layer != layer) continue;
      weight.residence = in_ram();
      plan_.memory.host_weights += weight.bytes();
      plan_.memory.weights -= weight.bytes();
    }
  }

  void shrink_context_to_fit() {
    set_context(settings_.max_context.value_or(plan_.config.max_positions));
    while (!settings_.max_context && !fits_easily() && plan_.max_context > kLeastAutomaticContext) {
      const int page = plan_.paging.page_tokens;
      const int shorter = plan_.max_context * 7 / 8 / page * page;
      set_context(std::max(shorter, kLeastAutomaticContext));
    }
  }

  // Weights in RAM are the CPU's, which runs every format.
  void require_formats() const {
    for (const PlannedWeight& weight : plan_.weights.weights) {
      if (runs(weight) || (own_memory_ && weight.residence != Residence::kDevice)) continue;
      const bool could_stay =
          weight.spec.role == Role::kRoutedExpert && device_.capabilities().offloads;
      fail("device ", settings_.given.device, " can't run ", name_of(weight.layout.format),
           " weights, such as ", quote(weight.spec.name), ": use ",
           could_stay ? "experts=cpu" : "device=cpu", ", or ",
           files_.converted ? "the original model with " : "",
           "weights=q8 or q4, which rounds them again");
    }
  }

  std::optional<Shortfall> find_shortfall() const {
    const MemoryPlan& memory = plan_.memory;
    if (memory.host_weights > memory.host_available) return Shortfall::kHostExperts;
    if (memory.total <= memory.available) return {};
    if (memory.weights < memory.available && plan_.max_context > kLeastAutomaticContext)
      return Shortfall::kKvCache;
    const bool could_offload =
        device_.capabilities().offloads && plan_.host_expert_layers < plan_.config.moe_layers();
    return could_offload ? Shortfall::kDeviceExperts : Shortfall::kWeights;
  }

  // A tenth of what the weights leave is kept for the rest of the process and the machine.
  bool fits_easily() const {
    const MemoryPlan& memory = plan_.memory;
    return memory.total <= memory.available - (memory.available - memory.weights) / 10;
  }

  int modest_context() const {
    const int longest = plan_.config.max_positions;
    return settings_.max_context.value_or(own_memory_ ? std::min(longest, kContextBeforeExperts)
                                                      : longest);
  }

  bool runs(const PlannedWeight& weight) const {
    return device_.capabilities().multiplies(weight.layout.format);
  }

  // A rank's own copy lies in the memory of its NUMA node, as a shared mapping would not.
  Residence in_ram() const {
    return files_.converted && !plan_.weights.is_shard ? Residence::kMapped : Residence::kHost;
  }

  // The ranks on a machine all plan before any of them loads. Engines that map one file share its
  // pages.
  int64_t own_ram() const {
    const int64_t shared =
        in_ram() == Residence::kMapped ? files_.converted->file().mapped_by_another() : 0;
    return available_memory("/", std::min(shared, plan_.weights.bytes)) /
           settings_.seat.local_ranks;
  }

  const ModelFiles& files_;
  const Settings& settings_;
  const Device& device_;
  std::optional<int64_t> own_memory_;
  int64_t page_bytes_ = 0;  // These two are of every layer's caches.
  int64_t sliding_page_bytes_ = 0;
  LoadPlan plan_;
};

}  // namespace

CacheFormat choose_cache_format(const Settings& settings, const WeightPlan& weights) {
  const bool is_wide = weights.label == "f32" || weights.label == "f16";
  return settings.cache.value_or(is_wide ? CacheFormat::kF32 : CacheFormat::kBf16);
}

LoadPlan plan_load(const ModelFiles& files, const Settings& settings, const Device& device,
                   ProcessGroup* group) {
  if (group != nullptr) require_agreement(*group, files, settings, device.capabilities());
  const auto least = [&](int own) { return group != nullptr ? least_of_all(*group, own) : own; };

  std::optional<Planner> planner(std::in_place, files, settings, device, true);
  // Every rank takes part, also one whose files lack the draft layer.
  const bool all_draft = least(files.config.draft_layer && planner->is_roomy() ? 1 : 0) == 1;
  if (files.config.draft_layer && !settings.draft_tokens && !all_draft)
    planner.emplace(files, settings, device, false);
  planner->set_context(least(planner->plan().max_context));
  return planner->take();
}

}  // namespace abyssal
