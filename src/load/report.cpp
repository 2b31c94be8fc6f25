#include "load/report.h"

#include <cmath>

#include "core/error.h"
#include "formats/names.h"
#include "load/devices.h"
#include "load/forecast.h"
#include "model/sharding.h"

namespace abyssal {
namespace {

Architecture architecture_of(const ModelFiles& files) {
  const ModelConfig& config = files.config;
  int64_t parameters = 0;
  double active = 0;
  for (const PlannedWeight& weight : files.weights.weights) {
    const WeightSpec& spec = weight.spec;
    if (!spec.copy && !spec.draft && !weight.row_type) parameters += spec.elements();
    active += share_read(spec, config) * static_cast<double>(spec.elements());
  }
  return {.model_type = config.model_type,
          .attention = std::string(config.attention->name()),
          .layers = config.layers(),
          .moe_layers = config.moe_layers(),
          .hidden_size = config.hidden_size,
          .heads = config.attention->heads(),
          .routed_experts = config.moe.experts,
          .experts_per_token = config.moe.experts_per_token,
          .vocab_size = config.vocab_size,
          .max_positions = config.max_positions,
          .parameters = parameters,
          .active_parameters = std::llround(active)};
}

const char* word_for(DraftLayerUse use) {
  constexpr const char* kWords[] = {"used", "none", "off", "absent", "no_room"};
  return kWords[static_cast<int>(use)];
}

// The most precise smaller format that would leave room, if there is one.
std::string suggest_weights(const LoadPlan& plan, const ModelFiles& files, int64_t room,
                            bool without_experts = false) {
  if (files.converted) return "";
  ModelConfig whole = files.config;
  whole.draft_layer = plan.config.draft_layer;
  int64_t bytes = 0;
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kQ8, WeightFormat::kQ4}) {
    const WeightPlan other = shard_weights(files.plan(whole, format), whole, plan.config.shard);
    bytes = other.bytes - other.table_bytes();
    for (const PlannedWeight& weight : other.weights)
      bytes -= without_experts && weight.spec.role == Role::kRoutedExpert ? weight.bytes() : 0;
    if (bytes <= room)
      return concat("with weights=", name_of(format), " they would take ", format_bytes(bytes));
  }
  return concat("even with weights=q4 they would take ", format_bytes(bytes));
}

// Calls use(plan, files, device) for a model that is known only by its config.
template <typename Use>
auto with_plan(const ModelSource& model, const Settings& settings, const Use& use) {
  const ModelFiles files(model, settings, ModelFiles::Need::kConfig);
  const std::unique_ptr<Backend> device = make_unchecked_backend(settings);
  return use(plan_load(files, settings, *device), files, *device);
}

ModelInfo describe_with(const ModelSource& model, const Settings& settings,
                        bool times_disk = true) {
  return with_plan(model, settings,
                   [&](const LoadPlan& plan, const ModelFiles& files, const Device& device) {
                     return report(plan, files, settings, device, times_disk);
                   });
}

}  // namespace

ModelInfo report(const LoadPlan& plan, const ModelFiles& files, const Settings& settings,
                 const Device& device, bool times_disk) {
  MemoryPlan memory = plan.memory;
  double bytes_read = 0;
  for (const PlannedWeight& weight : plan.weights.weights)
    bytes_read += share_read(weight.spec, plan.config) * static_cast<double>(weight.bytes());
  memory.weights_read_per_token = std::llround(bytes_read);
  const std::set<Token>& stops = plan.config.stop_tokens;
  return {.architecture = architecture_of(files),
          .weights = plan.weights.label,
          .cache = std::string(name_of(plan.cache_format)),
          .kernels = device.capabilities().name,
          .converted = files.converted != nullptr,
          .threads = settings.threads,
          .prefill_chunk = settings.prefill_chunk,
          .max_context = plan.max_context,
          .max_sequences = settings.max_sequences,
          .memory = memory,
          .stop_token_ids = {stops.begin(), stops.end()},
          .default_sampling = plan.config.sampling,
          .draft_tokens = plan.draft_tokens,
          .prefix_cache = settings.given.prefix_cache,
          .device = settings.given.device,
          .cpu_expert_layers = plan.host_expert_layers,
          .ranks = settings.seat.ranks,
          .draft_layer = word_for(plan.draft_layer),
          .fits = !plan.shortfall,
          .step_tokens = settings.prefill_chunk * plan.capacity.prompt_chunks,
          .disk = forecast(plan, files, settings, times_disk),
          .lookup_tokens = plan.lookup_tokens,
          .streams_experts = plan.offload.buffer_bytes > 0};
}

void require_fit(const LoadPlan& plan, const ModelFiles& files, const Settings& settings) {
  if (!plan.shortfall) return;
  const MemoryPlan& memory = plan.memory;
  const int64_t rest = memory.total - memory.weights;
  const bool streams = memory.disk_weights > 0;
  // Rounded up, since the next process may be a little larger.
  const auto available = [&](int64_t bytes, int64_t needed, bool is_ram) {
    std::string text = format_bytes(bytes) + " is available";
    if (!is_ram || !settings.memory || bytes < *settings.memory - plan.ram.process_bytes)
      return text;
    const int64_t mebibytes = round_up<int64_t>(((needed + plan.ram.process_bytes) >> 20) + 8, 16);
    return concat(text, " under memory=", format_bytes(*settings.memory),
                  ", which would have to be ", mebibytes, "MiB");
  };
  const std::string in_host = available(memory.host_available, plan.host_needed, true);
  const std::string needs =
      concat(streams && !settings.gpu ? "even with its routed experts on disk, " : "",
             settings.seat.ranks > 1 ? "each rank needs " : "the model needs ",
             format_bytes(memory.total), settings.gpu ? " of GPU" : " of", " memory, but ",
             available(memory.available, memory.total, settings.is_on_cpu()), ": ");
  switch (*plan.shortfall) {
    case Shortfall::kHostExperts: {
      if (streams) {
        fail("even on disk, the experts that the GPU has no room for need ",
             format_bytes(plan.host_needed), " of RAM, but ", in_host);
      }
      const std::string advice =
          suggest_weights(plan, files, memory.host_available + memory.weights);
      fail("the experts that stay in RAM take ", format_bytes(memory.host_weights), ", but ",
           in_host, advice.empty() ? "" : ": as for all the weights, ", advice);
    }
    case Shortfall::kKvCache:
      fail(needs, "cache and scratch take ", format_bytes(memory.cache + memory.scratch),
           ", so lower max_context", memory.cache_windows > 0 ? ", max_sequences" : "",
           " or prefill_chunk, or use cache=q8");
    case Shortfall::kDeviceExperts:
      fail(needs, "use experts=auto, which leaves some in RAM");
    case Shortfall::kWeights: {
      const std::string advice =
          suggest_weights(plan, files, memory.available - rest, memory.host_weights > 0 || streams);
      fail(needs, streams ? "its other " : "its ", plan.weights.label, " weights take ",
           format_bytes(memory.weights), advice.empty() ? "" : ", and ", advice);
    }
  }
}

ModelInfo describe(const ModelSource& model, const Options& options) {
  return describe_with(model, Settings(options));
}

ModelInfo describe_for_ranks(const ModelSource& model, const Options& options, int ranks,
                             bool times_disk) {
  require(ranks >= 1, "ranks must be at least 1, not ", ranks);
  return describe_with(model, Settings(options, {0, ranks, 0, ranks, ranks}), times_disk);
}

void require_fit(const ModelSource& model, const Options& options) {
  const Settings settings(options);
  with_plan(model, settings, [&](const LoadPlan& plan, const ModelFiles& files, const Device&) {
    require_fit(plan, files, settings);
  });
}

}  // namespace abyssal
