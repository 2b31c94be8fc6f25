#include "load/plan.h"

#include <algorithm>
#include <map>
#include <utility>

#include "core/error.h"
#include "core/system.h"
#include "formats/names.h"
#include "load/agreement.h"
#include "load/disk_cache_memory.h"
#include "model/sharding.h"
#include "weights/read_queue.h"

namespace abyssal {
namespace {

// The context shrinks to fit memory unasked, but not below this.
constexpr int kLeastAutomaticContext = 2048;
// On a GPU, up to this much context comes before experts.
constexpr int kContextBeforeExperts = 32768;
// Hot experts take all else, but for what other programs may soon want.
constexpr int64_t kMostSpareBesideHotExperts = 1L << 30;
// Streaming starts and ends with one buffer's worth that overlaps nothing.
constexpr int64_t kMostBufferBytes = 256 << 20;
constexpr int kLeastWaves = 8;  // In a whole layer.
// The GPU maps pinned RAM with 8 bytes for each 4 KiB.
constexpr int kPinnedBytesPerTableByte = 512;
// The prefix cache keeps its windows in the sliding pages that running sequences leave free.
constexpr int kLeastCachedSequences = 16;

// With experts on disk, or hot ones on a GPU, whatever the context takes is lost to them. So
// unasked it has at most a fifth of what the other weights leave. Beside a disk it also has at most
// a third with V4's windows, and no more than this.
constexpr int kMostContextBesideDisk = 131072;
// A step then has up to so many chunks of prompts, within a third of that memory. Where that
// binds, a prompt's speed is in proportion to them, and decode misses nearly everything anyway.
constexpr int kMostChunks = 8;
constexpr int kStepTokensPerThread = 32;

struct Choices {
  bool has_room_for_drafts = true;
  bool streams = false;  // From disk.
  int gpu_chunks = 0;    // In a step whose experts are streamed from RAM to a GPU. 0: none are.
};

class Planner {
 public:
  Planner(const ModelFiles& files, const Settings& settings, const Device& device, Choices choices)
      : files_(files),
        settings_(settings),
        device_(device),
        own_memory_(device.own_memory()),
        streams_(choices.streams),
        feeds_gpu_(choices.gpu_chunks > 0),
        chunks_(std::max(choices.gpu_chunks, 1)) {
    shard_model(choices.has_room_for_drafts);
    plan_caches();
    place_weights();
    shrink_context_to_fit();
    lengthen_steps();
    require_formats();
  }

  LoadPlan take() { return std::move(plan_); }
  const LoadPlan& plan() const { return plan_; }

  // Whether all that was asked for fits, and a modest context if none was. Of experts on disk, half
  // must: with fewer, the disk sets the pace, and a draft's reads cost all that it could save.
  bool is_roomy() const {
    if (streams_) return !plan_.shortfall && 2 * room_for_experts() >= plan_.memory.disk_weights;
    return plan_.max_context >= modest_context() && fits_easily() &&
           plan_.host_needed <= plan_.memory.host_available;
  }

  int modest_context() const {
    const int longest = plan_.config.max_positions;
    return settings_.max_context.value_or(own_memory_ ? std::min(longest, kContextBeforeExperts)
                                                      : longest);
  }

  // Whether it lacks RAM, of which it would need less with the experts on disk.
  bool should_stream() const {
    const bool lacks_ram =
        own_memory_ ? plan_.shortfall == Shortfall::kHostExperts : plan_.shortfall.has_value();
    return (lacks_ram || settings_.expert_cache) && !files_.is_shape() &&
           std::ranges::any_of(plan_.weights.weights, is_routed);
  }

  // Of streamed experts, it counts the least that must be in RAM.
  void set_context(int context) {
    const int pages = ceil_div(context, plan_.paging.page_tokens);
    const int tokens = pages * plan_.paging.page_tokens;
    const int sequences =
        std::max(settings_.max_sequences, settings_.given.prefix_cache ? kLeastCachedSequences : 0);
    const auto sliding_for = [&](int chunks) {
      const int rows = chunks * settings_.prefill_chunk;
      return std::min(sliding_pages_for(plan_.paging, sequences, rows), pages);
    };
    plan_.max_context = context;
    const int batch_rows = std::min(rows_of(chunks_), tokens);
    plan_.capacity = {
        std::min(rows_of(1), tokens), pages,   sliding_for(chunks_),
        streams_ ? batch_rows : 0,    chunks_, !streams_ && chunks_ > 1 ? batch_rows : 0};

    const Capacity& capacity = plan_.capacity;
    const Limits limits = limits_of(plan_.config, capacity.rows, tokens, capacity);
    MemoryPlan& memory = plan_.memory;
    memory.cache_windows = sliding_page_bytes_ * sliding_for(1);
    memory.cache = page_bytes_ * pages + memory.cache_windows;
    memory.scratch = activation_bytes(plan_.config, capacity.rows, capacity.batch_rows()) +
                     device_.scratch_bytes(limits) +
                     sliding_page_bytes_ * (sliding_for(chunks_) - sliding_for(1));
    if (settings_.given.disk_cache)
      memory.scratch +=
          disk_cache_memory(page_bytes_, sliding_page_bytes_, plan_.paging.window_pages);
    if (feeds_gpu_)
      memory.scratch +=
          2 * plan_.offload.buffer_bytes + memory.host_weights / kPinnedBytesPerTableByte;
    memory.total = memory.weights + memory.cache + memory.scratch;
    plan_.host_needed = memory.host_weights +
                        (feeds_gpu_ || has_hot_experts() ? kOffloadRingBytes : 0) +
                        (plan_.host_expert_layers > 0 ? offload_ram_bytes(limits) : 0);
    memory.expert_cache = 0;
    if (!plan_.expert_pools.empty()) {
      const int64_t readers = ReadQueue::scratch_bytes(direct_readers(settings_.threads));
      if (!own_memory_) memory.scratch += readers;
      ram_needed() += readers;
      set_expert_cache(0);
    }
    plan_.shortfall = find_shortfall();
  }

  void set_chunks(int chunks) { chunks_ = chunks; }

  void give_the_rest_to_experts() {
    set_expert_cache(room_for_experts());
    if (!has_hot_experts()) return;
    MemoryPlan& memory = plan_.memory;
    memory.hot_experts = plan_.offload.hot_bytes = std::min(
        {room_for_hot_experts(), settings_.hot_experts.value_or(INT64_MAX), memory.host_weights});
    memory.total += memory.hot_experts;
  }

  // In RAM they spare a token next to nothing. So they go there only if nobody has asked to save
  // memory, and they take under half of what is left.
  void hold_tables_if_plentiful() {
    MemoryPlan& memory = plan_.memory;
    const int64_t left = plan_.ram.available - ram_needed();
    if (settings_.memory || streams_ || files_.is_shape() || 2 * memory.disk_tables > left) return;
    for (PlannedWeight& weight : plan_.weights.weights) {
      if (weight.row_type) weight.residence = Residence::kHost;
    }
    (own_memory_ ? memory.host_weights : memory.weights) += memory.disk_tables;
    ram_needed() += std::exchange(memory.disk_tables, 0);
  }

 private:
  static bool is_routed(const PlannedWeight& weight) {
    return weight.spec.role == Role::kRoutedExpert;
  }

  int rows_of(int chunks) const {
    return chunks * settings_.prefill_chunk + settings_.max_sequences + plan_.draft_rows;
  }

  int64_t& ram_needed() { return own_memory_ ? plan_.host_needed : plan_.memory.total; }

  int64_t room_for_experts() const {
    const MemoryPlan& memory = plan_.memory;
    const int64_t left =
        own_memory_
            ? memory.host_available - plan_.host_needed - plan_.ram.spare(memory.host_available)
            : memory.available - memory.total - plan_.ram.spare(memory.available - memory.weights);
    return settings_.expert_cache.value_or(memory.expert_cache + left);
  }

  // Experts on disk are the CPU's alone.
  bool has_hot_experts() const {
    return plan_.host_expert_layers > 0 && !streams_ && settings_.hot_experts != 0;
  }

  int64_t room_for_hot_experts() const {
    const MemoryPlan& memory = plan_.memory;
    const int64_t spare =
        std::min((memory.available - memory.weights) / 10, kMostSpareBesideHotExperts);
    return std::max<int64_t>(memory.available - memory.total - spare, 0);
  }

  struct ExpertBytes {
    int64_t all = 0;
    int64_t largest = 0;
  };

  ExpertBytes expert_bytes_in(int layer) const {
    std::map<int, int64_t> each;
    ExpertBytes bytes;
    for (const PlannedWeight& weight : plan_.weights.weights) {
      if (!is_routed(weight) || weight.spec.layer != layer) continue;
      bytes.all += weight.bytes();
      bytes.largest = std::max(bytes.largest, each[weight.spec.expert] += weight.bytes());
    }
    return bytes;
  }

  void set_expert_cache(int64_t bytes) {
    plan_.expert_pools.fill(bytes, plan_.config.moe.experts_per_token);
    ram_needed() += plan_.expert_pools.bytes() - plan_.memory.expert_cache;
    plan_.memory.expert_cache = plan_.expert_pools.bytes();
  }

  void shard_model(bool has_room) {
    ModelConfig whole = files_.config;
    whole.draft_layer &= has_room;
    plan_.draft_layer = has_room ? files_.draft_layer : DraftLayerUse::kNoRoom;
    plan_.draft_tokens =
        whole.draft_layer ? settings_.draft_tokens.value_or(files_.most_drafts()) : 0;
    plan_.lookup_tokens = settings_.draft_tokens ? 0 : kMaxLookups;
    constexpr int kLongLookups = 4;  // At once. With more sequences, short ones pay better.
    plan_.draft_rows =
        std::max({settings_.max_sequences * plan_.draft_tokens,
                  std::min(settings_.max_sequences, kLongLookups) * plan_.lookup_tokens,
                  whole.uses_dspark() ? whole.dspark->block : 0});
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
    // Tables would take address space in a mapping, though they are never read there.
    plan_.weights.may_map = plan_.weights.table_bytes() == 0 || !address_space_limit();
    for (PlannedWeight& weight : plan_.weights.weights)
      weight.residence = weight.row_type ? Residence::kLookedUp
                         : own_memory_   ? Residence::kDevice
                                         : in_ram();
    plan_.memory.disk_tables = plan_.weights.table_bytes();
    plan_.memory.weights = plan_.weights.bytes - plan_.memory.disk_tables;
    plan_.ram = RamBudget(files_, settings_, plan_.weights, in_ram() == Residence::kMapped);
    plan_.memory.available = own_memory_.value_or(plan_.ram.available);
    if (streams_) choose_chunks();
    if (offloads) offload_experts();
    if (streams_) leave_experts_on_disk();
  }

  void choose_chunks() {
    int64_t room = plan_.memory.available;
    for (const PlannedWeight& weight : plan_.weights.weights)
      room -= is_routed(weight) || weight.row_type ? 0 : weight.bytes();
    const auto bytes_for = [&](int chunks) {
      return activation_bytes(plan_.config, rows_of(1), rows_of(chunks)) +
             sliding_page_bytes_ * sliding_pages_for(plan_.paging, 0, rows_of(chunks));
    };
    chunks_ = std::clamp(kMaxContext / settings_.prefill_chunk, 1, kMostChunks);
    while (chunks_ > 1 && bytes_for(chunks_) - bytes_for(1) > room / 3) --chunks_;
  }

  // All that a GPU hasn't taken.
  void leave_experts_on_disk() {
    MemoryPlan& memory = plan_.memory;
    for (PlannedWeight& weight : plan_.weights.weights) {
      if (!is_routed(weight) || weight.residence == Residence::kDevice) continue;
      weight.residence = Residence::kStreamed;
      memory.disk_weights += weight.bytes();
    }
    (own_memory_ ? memory.host_weights : memory.weights) -= memory.disk_weights;
    plan_.expert_pools = ExpertPools(plan_.weights);
  }

  void offload_experts() {
    using enum Settings::Experts;
    plan_.memory.host_available = plan_.ram.available;
    if (settings_.experts == kGpu) return;
    int required = 0;
    for (int layer = 0; layer < plan_.config.all_layers(); ++layer) {
      if (!plan_.config.is_moe(layer)) continue;
      set_context(modest_context());
      if (settings_.experts == kCpu || !fits_easily()) {
        ++required;
      } else if (!should_make_way(layer, required)) {
        return;
      }
      leave_experts_in_ram(layer);
    }
  }

  // Hot experts serve far more choices than a whole layer of their size, but must be in RAM too.
  // And each layer in RAM calls the CPU, which costs more than that saves if few layers had to go.
  bool should_make_way(int layer, int required) const {
    constexpr int kFewLayers = 8;  // One in so many.
    if (!settings_.hot_experts && kFewLayers * required <= plan_.config.moe_layers()) return false;
    const int64_t ram = plan_.memory.host_available;
    return has_hot_experts() &&
           room_for_hot_experts() < settings_.hot_experts.value_or(INT64_MAX) &&
           plan_.host_needed + expert_bytes_in(layer).all <= ram - plan_.ram.spare(ram);
  }

  void leave_experts_in_ram(int layer) {
    plan_.host_expert_layers += 1;
    if (feeds_gpu_) {
      const auto [all, largest] = expert_bytes_in(layer);
      plan_.offload.stream_rows = settings_.stream_rows;
      plan_.offload.buffer_bytes =
          std::max({plan_.offload.buffer_bytes, largest,
                    round_up<int64_t>(std::min(all / kLeastWaves, kMostBufferBytes), 64)});
    }
    for (PlannedWeight& weight : plan_.weights.weights) {
      if (!is_routed(weight) || weight.spec.layer != layer) continue;
      weight.residence = in_ram();
      plan_.memory.host_weights += weight.bytes();
      plan_.memory.weights -= weight.bytes();
    }
  }

  void shrink_context_to_fit() {
    const bool crowds_experts = streams_ && !own_memory_;
    const int longest =
        std::min(plan_.config.max_positions, crowds_experts ? kMostContextBesideDisk : kMaxContext);
    const auto is_too_long = [&, &memory = plan_.memory] {
      const int64_t room = memory.available - memory.weights;
      const bool keeps_much = memory.cache - memory.cache_windows > room / 5;
      const bool crowds_hot =
          has_hot_experts() && plan_.max_context > modest_context() &&
          room_for_hot_experts() <
              std::min(settings_.hot_experts.value_or(INT64_MAX), memory.host_weights);
      return !fits_easily() || (crowds_hot && keeps_much) ||
             (crowds_experts && (keeps_much || memory.cache > room / 3));
    };
    set_context(settings_.max_context.value_or(longest));
    while (!settings_.max_context && is_too_long() && plan_.max_context > kLeastAutomaticContext) {
      const int page = plan_.paging.page_tokens;
      const int shorter = plan_.max_context * 7 / 8 / page * page;
      const bool passes_modest = own_memory_ && plan_.max_context > modest_context();
      set_context(std::max(shorter, passes_modest ? modest_context() : kLeastAutomaticContext));
    }
    while (chunks_ > 1 && !fits_easily()) {
      --chunks_;
      set_context(plan_.max_context);
    }
  }

  // A step reads every expert once, which many threads would outrun with one chunk. Whoever sets
  // `prefill_chunk` has chosen a step's length.
  void lengthen_steps() {
    if (streams_ || settings_.given.prefill_chunk || !settings_.is_on_cpu() ||
        plan_.config.moe_layers() == 0)
      return;
    const int wanted = kStepTokensPerThread * settings_.threads / settings_.prefill_chunk;
    for (chunks_ = std::clamp(wanted, 1, kMostChunks);; --chunks_) {
      set_context(plan_.max_context);
      if (chunks_ == 1 || fits_easily()) return;
    }
  }

  void require_formats() const {
    for (const PlannedWeight& weight : plan_.weights.weights) {
      if (device_.capabilities().multiplies(weight.layout.format)) continue;
      fail("device ", settings_.given.device, " can't run ", name_of(weight.layout.format),
           " weights, such as ", quote(weight.spec.name), ": use device=cpu, or ",
           files_.converted ? "the original model with " : "",
           "weights=q8 or q4, which rounds them again");
    }
  }

  std::optional<Shortfall> find_shortfall() const {
    const MemoryPlan& memory = plan_.memory;
    if (plan_.host_needed > memory.host_available) return Shortfall::kHostExperts;
    if (memory.total <= memory.available) return {};
    if (memory.weights + (own_memory_ ? 0 : memory.expert_cache) < memory.available &&
        plan_.max_context > kLeastAutomaticContext)
      return Shortfall::kKvCache;
    const bool could_offload =
        device_.capabilities().offloads && plan_.host_expert_layers < plan_.config.moe_layers();
    return could_offload ? Shortfall::kDeviceExperts : Shortfall::kWeights;
  }

  // A tenth of what the weights leave is kept spare.
  bool fits_easily() const {
    const MemoryPlan& memory = plan_.memory;
    const int64_t room = memory.available - memory.weights;
    return memory.total <= memory.available - (own_memory_ ? room / 10 : plan_.ram.spare(room));
  }

  // A rank's own copy lies in the memory of its NUMA node, as a shared mapping would not. Beside
  // experts on disk, a copy is what the kernel can neither evict nor read ahead of.
  Residence in_ram() const {
    const bool maps =
        files_.converted && plan_.weights.may_map && !plan_.weights.is_shard && !streams_;
    return maps ? Residence::kMapped : Residence::kHost;
  }

  const ModelFiles& files_;
  const Settings& settings_;
  const Device& device_;
  std::optional<int64_t> own_memory_;
  bool streams_;
  bool feeds_gpu_;
  int chunks_;
  int64_t page_bytes_ = 0;  // These two are of every layer's caches.
  int64_t sliding_page_bytes_ = 0;
  LoadPlan plan_;
};

// With the longest steps that leave the modest context, or most of a shorter one.
void stream_to_gpu_if_room(std::optional<Planner>& planner, const ModelFiles& files,
                           const Settings& settings, const Device& device) {
  const int context = std::min(planner->modest_context(), planner->plan().max_context / 4 * 3);
  const bool has_room_for_drafts = planner->plan().draft_layer != DraftLayerUse::kNoRoom;
  // Whoever sets `prefill_chunk` has chosen a step's length.
  for (int chunks = settings.given.prefill_chunk ? 1 : kMostChunks; chunks > 0; chunks /= 2) {
    Planner other(files, settings, device, {has_room_for_drafts, false, chunks});
    if (other.plan().shortfall || other.plan().max_context < context) continue;
    planner.emplace(std::move(other));
    return;
  }
}

}  // namespace

CacheFormat choose_cache_format(const Settings& settings, const WeightPlan& weights) {
  // A GPU attends to float32 on a kernel that is meant for checking, so there it must be asked for.
  const bool is_wide = settings.gpu ? settings.weights == WeightFormat::kF32
                                    : weights.label == "f32" || weights.label == "f16";
  return settings.cache.value_or(is_wide ? CacheFormat::kF32 : CacheFormat::kBf16);
}

LoadPlan plan_load(const ModelFiles& files, const Settings& settings, const Device& device,
                   ProcessGroup* group) {
  const auto least = [&](int own) { return group != nullptr ? least_of_all(*group, own) : own; };

  const auto all = [&](bool own) { return least(own ? 1 : 0) == 1; };
  const auto any = [&](bool own) { return !all(!own); };
  std::optional<Planner> planner;
  const auto plan = [&](bool streams) {
    planner.emplace(files, settings, device, Choices{true, streams});
    // Every rank takes part, also one whose files lack the draft layer.
    const bool all_draft = all(files.config.draft_layer && planner->is_roomy());
    if (files.config.draft_layer && !settings.draft_tokens && !all_draft)
      planner.emplace(files, settings, device, Choices{false, streams});
  };
  plan(false);
  if (any(planner->should_stream())) {
    plan(true);
  } else if (planner->plan().host_expert_layers > 0 && settings.stream_rows != 0) {
    stream_to_gpu_if_room(planner, files, settings, device);
  }
  planner->set_chunks(least(planner->plan().capacity.prompt_chunks));
  planner->set_context(least(planner->plan().max_context));
  planner->give_the_rest_to_experts();
  planner->hold_tables_if_plentiful();
  return planner->take();
}

}  // namespace abyssal
