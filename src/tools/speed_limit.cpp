#include <cmath>

#include "abyssal/benchmark.h"
#include "core/error.h"
#include "formats/names.h"
#include "load/forecast.h"
#include "load/plan.h"
#include "model/sharding.h"
#include "tools/work.h"

namespace abyssal {
namespace {

// What one step of that many sequences reads, if they choose their experts independently.
double bytes_read(const WeightPlan& plan, const ModelConfig& config, int sequences) {
  double bytes = 0;
  for (const PlannedWeight& weight : plan.weights) {
    const double unread = std::pow(1 - share_read(weight.spec, config), sequences);
    bytes += (1 - unread) * static_cast<double>(weight.bytes());
  }
  return bytes;
}

// Of one token of a prompt, which has no need of the output head, nor of the MLP before it.
double product_seconds(const WeightPlan& plan, const ModelConfig& config,
                       const Ceilings& ceilings) {
  double seconds = 0;
  for (const PlannedWeight& weight : plan.weights) {
    using enum Role;
    const WeightSpec& spec = weight.spec;
    const bool in_mlp = spec.role == kRouter || spec.role == kMlp || spec.role == kRoutedExpert;
    if (spec.role == kEmbedding || spec.role == kHead ||
        (in_mlp && spec.layer == config.layers() - 1))
      continue;
    seconds += share_read(spec, config) * static_cast<double>(weight.elements()) /
               peak_of(arithmetic_of(weight.layout.format), ceilings);
  }
  return seconds;
}

}  // namespace

double speed_limit(const ModelSource& model, const Options& options, const Workload& workload,
                   const Ceilings& ceilings) {
  require(workload.tokens >= 1 && workload.batch >= 1, "a workload needs a token and a sequence");
  const Settings settings(options);
  const ModelFiles files(model, settings, ModelFiles::Need::kConfig);
  const ModelConfig config = shard_config(files.config, settings.shard);
  const WeightPlan plan = shard_weights(files.weights, files.config, settings.shard);

  const RecordSpec records =
      config.attention->caches(0, choose_cache_format(settings, files.weights)).at(0);
  const double with_records = peak_of(arithmetic_of(records), ceilings);
  const double with_weights = std::max(
      with_records, peak_of(arithmetic_of(weight_format_named(plan.label).value()), ceilings));
  double attention = INFINITY;
  for (const AttentionCost& cost : config.attention->costs(workload)) {
    attention =
        std::min(attention, cost.with_weights / with_weights + cost.with_records / with_records);
  }
  if (workload.phase == Phase::kPrefill)
    return 1 / (product_seconds(plan, config, ceilings) + attention);
  const double bytes = bytes_read(plan, config, workload.batch) / workload.batch;
  return 1 / (bytes / ceilings.read_bytes_per_second + attention);
}

}  // namespace abyssal
