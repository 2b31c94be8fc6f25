#include <cmath>

#include "abyssal/benchmark.h"
#include "core/error.h"
#include "engine/planner.h"
#include "formats/names.h"
#include "tools/profiler.h"

namespace abyssal {
namespace {

// What one step of that many sequences reads, if they choose their experts independently.
double bytes_read(const ModelFiles& files, int sequences) {
  double bytes = 0;
  for (const PlannedWeight& weight : files.plan.weights) {
    const double unread = std::pow(1 - share_read(weight.spec, files.config), sequences);
    bytes += (1 - unread) * static_cast<double>(weight.bytes());
  }
  return bytes;
}

// Of one token of a prompt, which has no need of the output head.
double weight_multiply_adds(const ModelFiles& files) {
  double count = 0;
  for (const PlannedWeight& weight : files.plan.weights) {
    const Role role = weight.spec.role;
    if (role != Role::kEmbedding && role != Role::kHead)
      count += share_read(weight.spec, files.config) * static_cast<double>(weight.elements());
  }
  return count;
}

// Of one token that sees `keys`, in the absorbed form for MLA.
double attention_multiply_adds(const ModelConfig& config, double keys) {
  const CacheSpec spec = cache_spec(config, CacheFormat::kF32);
  const IndexerConfig& indexer = config.indexer;
  const bool sparse = indexer.top_k > 0 && keys > indexer.top_k;
  double count = 0;
  for (int layer = 0; layer < config.layers(); ++layer) {
    count +=
        (sparse ? indexer.top_k : keys) * config.heads * (spec.key_width() + spec.value_width());
    if (sparse && config.is_indexed(layer)) count += keys * indexer.heads * indexer.width;
  }
  return count;
}

}  // namespace

double speed_limit(const ModelSource& model, const Options& options, const Workload& workload,
                   const Ceilings& ceilings) {
  require(workload.tokens >= 1 && workload.batch >= 1, "a workload needs a token and a sequence");
  const ModelFiles files(model, options, ModelFiles::Need::kConfig);
  const ModelConfig& config = files.config;
  const double float_peak = ceilings.f32_multiply_adds_per_second;
  const double keys = workload.depth + workload.tokens / 2.0;
  double attention = attention_multiply_adds(config, keys) / float_peak;
  if (workload.phase == Phase::kDecode) {
    const double bytes = bytes_read(files, workload.batch) / workload.batch;
    return 1 / (bytes / ceilings.read_bytes_per_second + attention);
  }

  const double peak = product_peak(weight_format_named(files.plan.label).value(), ceilings);
  if (const auto* mla = config.latent()) {
    const double heads = 1.0 * config.layers() * config.heads;
    const double width = mla->content_width + mla->value_width;
    const double expansion = heads * width * mla->latent_rank * workload.depth / workload.tokens;
    const double pairs = heads * (width + config.rope.width) * keys;
    attention = std::min(attention, expansion / peak + pairs / float_peak);
  }
  return 1 / (weight_multiply_adds(files) / peak + attention);
}

}  // namespace abyssal
