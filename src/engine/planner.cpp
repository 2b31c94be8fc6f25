#include "engine/planner.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "backend/devices.h"
#include "core/error.h"
#include "core/system.h"
#include "engine/agreement.h"
#include "engine/drafter.h"
#include "formats/names.h"

namespace abyssal {
namespace {

// The context shrinks to fit memory unasked, but not below this.
constexpr int kLeastAutomaticContext = 2048;
// On a GPU, up to this much context comes before experts, and more comes after all of them.
constexpr int kContextBeforeExperts = 32768;

// The ranks on a machine all plan before any of them loads.
// Engines that map one file share its pages.
int64_t own_ram(const ModelFiles& files) {
  const bool maps = files.converted && files.seat.ranks == 1;
  const int64_t shared = maps ? files.converted->file().mapped_by_another() : 0;
  return available_memory("/", std::min(shared, files.plan.bytes)) / files.seat.local_ranks;
}

int bounded(const char* name, std::optional<int> value, int fallback, int most) {
  require(!value || (*value >= 1 && *value <= most), name, " must be from 1 to ", most, ", not ",
          value.value_or(0));
  return value.value_or(fallback);
}

// BF16 is what these models were trained to hold. Those published with more bits keep them.
CacheFormat choose_cache(const std::string& option, const WeightPlan& plan) {
  if (option == "auto")
    return plan.label == "f32" || plan.label == "f16" ? CacheFormat::kF32 : CacheFormat::kBf16;
  const std::optional<CacheFormat> format = cache_format_named(option);
  require(format && format != CacheFormat::kF16, "cache must be auto, f32, bf16, fp8 or q8, not ",
          quote(option));
  return *format;
}

void describe_weights(const ModelFiles& files, ModelInfo& info) {
  const ModelConfig& config = files.whole_config;
  info.architecture = {.model_type = config.model_type,
                       .attention = config.latent() != nullptr ? "mla" : "gqa",
                       .layers = config.layers(),
                       .moe_layers = static_cast<int>(std::count(config.layer_is_moe.begin(),
                                                                 config.layer_is_moe.end(), true)),
                       .hidden_size = config.hidden_size,
                       .heads = config.heads,
                       .routed_experts = config.moe.experts,
                       .experts_per_token = config.moe.experts_per_token,
                       .vocab_size = config.vocab_size,
                       .max_positions = config.max_positions};
  double active = 0;
  for (const PlannedWeight& weight : files.whole_plan.weights) {
    if (!weight.spec.copy && !weight.spec.draft)
      info.architecture.parameters += weight.spec.elements();
    active += share_read(weight.spec, config) * static_cast<double>(weight.spec.elements());
  }
  double bytes_read = 0;
  for (const PlannedWeight& weight : files.plan.weights)
    bytes_read += share_read(weight.spec, config) * static_cast<double>(weight.bytes());
  info.architecture.active_parameters = std::llround(active);
  info.memory.weights_read_per_token = std::llround(bytes_read);
  info.memory.weights = files.plan.bytes;
  info.weights = files.plan.label;
  info.converted = files.converted != nullptr;
}

void plan_context(const ModelConfig& config, const Backend& backend, int context, ModelInfo& info) {
  info.max_context = context;
  const Capacity capacity = capacity_of(info);
  MemoryPlan& memory = info.memory;
  memory.cache = memory.cache_per_token * capacity.pages * kPageTokens;
  memory.scratch =
      Activations(config, capacity.rows, nullptr).bytes +
      backend.scratch_bytes(limits_of(config, capacity.rows, capacity.pages * kPageTokens));
  memory.total = memory.weights + memory.cache + memory.scratch;
}

// The most precise smaller format that would leave room, if there is one.
std::string suggest_weights(const ModelFiles& files, int64_t room, bool without_experts = false) {
  if (!files.source) return "";
  for (const WeightFormat format : {WeightFormat::kBf16, WeightFormat::kQ8, WeightFormat::kQ4}) {
    const WeightPlan plan = files.plan_as(format);
    int64_t bytes = plan.bytes;
    for (const PlannedWeight& weight : plan.weights)
      bytes -= without_experts && weight.spec.role == Role::kRoutedExpert ? weight.bytes() : 0;
    if (bytes <= room)
      return concat("with weights=", name_of(format), " they would take ", format_bytes(bytes));
    if (format == WeightFormat::kQ4)
      return concat("even with weights=q4 they would take ", format_bytes(bytes));
  }
  return "";
}

// A tenth of what the weights leave is kept for the rest of the process and the machine.
bool fits_easily(const MemoryPlan& memory) {
  return memory.total <= memory.available - (memory.available - memory.weights) / 10;
}

void fit_context(const ModelConfig& config, const Options& options, const Backend& backend,
                 int context, ModelInfo& info) {
  plan_context(config, backend, context, info);
  while (!options.max_context && !fits_easily(info.memory) && context > kLeastAutomaticContext) {
    context = std::max(context * 7 / 8 / kPageTokens * kPageTokens, kLeastAutomaticContext);
    plan_context(config, backend, context, info);
  }
}

int layer_of(const WeightSpec& spec, const ModelConfig& config) {
  return spec.draft ? config.layers() : std::stoi(spec.name.substr(spec.name.find('.') + 1));
}

// Leaves the routed experts of one layer after another in RAM, while `more` says so.
template <typename More>
void leave_experts(const ModelFiles& files, ModelInfo& info, const More& more) {
  std::map<int, int64_t> bytes_by_layer;
  for (const PlannedWeight& weight : files.plan.weights) {
    if (weight.spec.role == Role::kRoutedExpert)
      bytes_by_layer[layer_of(weight.spec, files.config)] += weight.bytes();
  }
  for (const auto& [layer, bytes] : bytes_by_layer) {
    if (!more()) return;
    info.cpu_expert_layers += 1;
    info.memory.host_weights += bytes;
    info.memory.weights -= bytes;
    info.memory.total -= bytes;
  }
}

void plan_gpu(const ModelFiles& files, const Options& options, const Backend& backend, int context,
              ModelInfo& info) {
  info.memory.host_available = own_ram(files);
  if (options.experts == "cpu") leave_experts(files, info, [] { return true; });
  if (options.experts == "auto") {
    const bool runs_all = std::ranges::all_of(files.plan.weights, [&](const PlannedWeight& weight) {
      return weight.spec.role != Role::kRoutedExpert || backend.can_multiply(weight.layout.format);
    });
    const int modest = options.max_context.value_or(std::min(context, kContextBeforeExperts));
    plan_context(files.config, backend, modest, info);
    leave_experts(files, info, [&] { return !runs_all || !fits_easily(info.memory); });
  }
  fit_context(files.config, options, backend, context, info);
}

// Experts that stay in RAM are the CPU's, which runs every format.
void require_formats(const ModelFiles& files, const Options& options, const Backend& backend,
                     const ModelInfo& info) {
  const std::set<int> in_ram = cpu_expert_layers(files.config, info.cpu_expert_layers);
  for (const PlannedWeight& weight : files.plan.weights) {
    if (backend.can_multiply(weight.layout.format) ||
        is_expert_in(in_ram, weight.spec, files.config))
      continue;
    fail("device ", options.device, " can't run ", name_of(weight.layout.format),
         " weights, such as ", quote(weight.spec.name), ": use ",
         weight.spec.role == Role::kRoutedExpert && backend.can_offload() ? "experts=cpu"
                                                                          : "device=cpu",
         ", or ", files.converted ? "the original model with " : "",
         "weights=q8 or q4, which rounds them again");
  }
}

ModelInfo plan_as_given(const ModelFiles& files, const Options& options, const Backend& backend) {
  const ModelConfig& config = files.config;
  const CacheFormat cache = choose_cache(options.cache, files.plan);
  ModelInfo info;
  describe_weights(files, info);
  info.cache = name_of(cache);
  info.device = options.device;
  info.kernels = backend.name();
  info.threads = choose_threads(options, files.seat);
  info.ranks = files.seat.ranks;
  info.prefill_chunk = bounded("prefill_chunk", options.prefill_chunk, 512, kMaxContext);
  info.max_sequences = bounded("max_sequences", options.max_sequences, 16, 4096);
  info.draft_tokens = config.draft_layer ? options.draft_tokens.value_or(kMaxDrafts) : 0;
  info.draft_layer = files.draft_layer;
  info.prefix_cache = options.prefix_cache;
  info.stop_token_ids = config.stop_tokens;
  info.default_sampling = config.sampling;

  MemoryPlan& memory = info.memory;
  const std::optional<int64_t> own_memory = backend.own_memory();
  memory.available = own_memory ? *own_memory : own_ram(files);
  for (int layer = 0; layer < config.layers() + (config.draft_layer ? 1 : 0); ++layer) {
    memory.cache_per_token += backend.cache_bytes_per_token(cache_spec(config, cache));
    if (config.is_indexed(layer))
      memory.cache_per_token += backend.cache_bytes_per_token(index_cache_spec(config, cache));
  }
  const int context =
      bounded("max_context", options.max_context, config.max_positions, kMaxContext);
  require(options.experts == "auto" || options.experts == "cpu" || options.experts == "gpu",
          "experts must be auto, cpu or gpu, not ", quote(options.experts));
  require(own_memory || options.experts != "gpu", "experts=gpu needs device=cuda");
  require(backend.can_offload() || options.experts != "cpu", "experts=cpu needs device=cuda");
  if (own_memory && backend.can_offload()) {
    plan_gpu(files, options, backend, context, info);
  } else {
    fit_context(config, options, backend, context, info);
  }
  require_formats(files, options, backend, info);
  return info;
}

}  // namespace

double share_read(const WeightSpec& spec, const ModelConfig& config) {
  if (spec.draft) return 0;
  if (spec.role == Role::kEmbedding) return config.tied_head ? 1 : 0;
  if (spec.role == Role::kRoutedExpert)
    return 1.0 * config.moe.experts_per_token / config.moe.experts;
  return spec.name.ends_with(".key_up") ? 0 : 1;  // Decoding uses its transposed copy.
}

std::set<int> cpu_expert_layers(const ModelConfig& config, int count) {
  std::set<int> layers;
  for (int layer = 0; std::ssize(layers) < count; ++layer) {
    if (config.is_moe(layer)) layers.insert(layer);
  }
  return layers;
}

bool is_expert_in(const std::set<int>& layers, const WeightSpec& spec, const ModelConfig& config) {
  return spec.role == Role::kRoutedExpert && layers.contains(layer_of(spec, config));
}

Capacity capacity_of(const ModelInfo& info) {
  const int pages = ceil_div(info.max_context, kPageTokens);
  const int decode_rows = info.max_sequences * (1 + info.draft_tokens);
  return {std::min(info.prefill_chunk + decode_rows, pages * kPageTokens), pages};
}

ModelInfo plan_engine(ModelFiles& files, const Options& options, const Backend& backend) {
  const auto is_q8t = [](const auto& weight) { return weight.layout.format == WeightFormat::kQ8T; };
  if (!backend.can_multiply(WeightFormat::kQ8T) && std::ranges::any_of(files.plan.weights, is_q8t))
    files.widen_transposes();
  ModelInfo info = plan_as_given(files, options, backend);
  const int longest = files.config.max_positions;
  const int enough = backend.own_memory() ? std::min(longest, kContextBeforeExperts) : longest;
  const bool roomy = info.max_context >= options.max_context.value_or(enough) &&
                     fits_easily(info.memory) &&
                     info.memory.host_weights <= info.memory.host_available;
  if (options.draft_tokens || info.draft_tokens == 0 || roomy) return info;
  files.drop_draft_layer("no_room");
  return plan_as_given(files, options, backend);
}

ModelInfo plan_together(ModelFiles& files, const Options& options, const Backend& backend,
                        Job& job) {
  require_agreement(job, files, options, backend);
  ModelInfo info = plan_engine(files, options, backend);
  if (least_of_all(job, info.draft_tokens) < info.draft_tokens) {
    files.drop_draft_layer("no_room");
    info = plan_engine(files, options, backend);
  }
  plan_context(files.config, backend, least_of_all(job, info.max_context), info);
  return info;
}

void require_fit(const ModelFiles& files, const ModelInfo& info) {
  const MemoryPlan& memory = info.memory;
  if (memory.host_weights > memory.host_available) {
    const std::string advice = suggest_weights(files, memory.host_available + memory.weights);
    fail("the experts that stay in RAM take ", format_bytes(memory.host_weights), ", but ",
         format_bytes(memory.host_available), " is available",
         advice.empty() ? "" : ": as for all the weights, ", advice);
  }
  if (memory.total <= memory.available) return;
  const bool on_gpu = info.device.starts_with("cuda");
  const std::string shortfall =
      concat(info.ranks > 1 ? "each rank needs " : "the model needs ", format_bytes(memory.total),
             on_gpu ? " of GPU" : " of", " memory, but ", format_bytes(memory.available),
             " is available: ");
  const int64_t rest = memory.total - memory.weights;
  if (memory.weights < memory.available && info.max_context > kLeastAutomaticContext) {
    fail(shortfall, "cache and scratch take ", format_bytes(rest),
         ", so lower max_context or prefill_chunk, or use cache=q8");
  }
  require(!on_gpu || info.cpu_expert_layers >= info.architecture.moe_layers, shortfall,
          "use experts=auto, which leaves some in RAM");
  const std::string advice =
      suggest_weights(files, memory.available - rest, memory.host_weights > 0);
  fail(shortfall, "its ", info.weights, " weights take ", format_bytes(memory.weights),
       advice.empty() ? "" : ", and ", advice);
}

ModelInfo describe(const ModelSource& model, const Options& options) {
  ModelFiles files(model, options, ModelFiles::Need::kConfig);
  return plan_engine(files, options, *make_unchecked_backend(options));
}

ModelInfo describe_for_ranks(const ModelSource& model, const Options& options, int ranks) {
  require(ranks >= 1, "ranks must be at least 1, not ", ranks);
  ModelFiles files(model, options, ModelFiles::Need::kConfig, {0, ranks, 0, ranks, ranks});
  return plan_engine(files, options, *make_unchecked_backend(options));
}

std::string version() { return ABYSSAL_VERSION; }

}  // namespace abyssal
