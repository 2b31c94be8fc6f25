#include "load/forecast.h"

#include "load/disk.h"

namespace abyssal {
namespace {

constexpr double kUsualDiskRate = 2e9;
// The weights in RAM are taken to be read at this rate by each thread, up to a desktop's limit.
constexpr double kThreadRate = 8e9;
constexpr double kMostRamRate = 80e9;
constexpr double kRoundingRate = 0.3e9;  // Weights a second that a thread gives another format.

// ExpertCache's on a trace of Kimi Linear's routing, by the share of the experts that it holds.
double hit_rate(double share) {
  constexpr std::pair<double, double> kMeasured[] = {
      {0, 0}, {0.02, 0.27}, {0.05, 0.43}, {0.1, 0.57}, {0.2, 0.70}, {0.4, 0.84}, {1, 1}};
  const auto* above = std::begin(kMeasured) + 1;
  while (above->first < share) ++above;
  const auto [less, fewer] = above[-1];
  return fewer + (above->second - fewer) * (share - less) / (above->first - less);
}

}  // namespace

DiskForecast forecast(const LoadPlan& plan, const ModelFiles& files, const Settings& settings,
                      bool times_disk) {
  const ExpertPools& pools = plan.expert_pools;
  if (pools.empty() || plan.shortfall) return {};
  DiskForecast expected{hit_rate(static_cast<double>(pools.bytes()) / pools.bytes_on_disk()),
                        kUsualDiskRate};
  if (const auto sample = times_disk ? files.sample_file() : std::nullopt) {
    expected.bytes_per_second = measure_disk(File(*sample), settings.threads);
    expected.is_measured = true;
  }
  double from_disk = 0;
  double from_ram = 0;
  double rounded = 0;
  for (const PlannedWeight& weight : plan.weights.weights) {
    const double share = share_read(weight.spec, plan.config);
    if (weight.residence != Residence::kDevice)
      from_ram += share * static_cast<double>(weight.bytes());
    if (weight.residence != Residence::kStreamed) continue;
    MatrixLayout stored = weight.layout;
    if (files.source && settings.weights)
      stored.format = files.source->open(weight.spec.parts[0], weight.spec.role)->encoding().format;
    const double missed = share * (1 - expected.hit_rate);
    from_disk += missed * static_cast<double>(stored.bytes());
    if (stored != weight.layout) rounded += missed * static_cast<double>(weight.elements());
  }
  // The two overlap, but for the end of each layer. Ranks on one machine share its disk.
  const double disk = from_disk * settings.seat.local_ranks / expected.bytes_per_second;
  const double ram = from_ram / std::min(settings.threads * kThreadRate, kMostRamRate) +
                     rounded / (settings.threads * kRoundingRate);
  expected.tokens_per_second = 1 / (std::max(disk, ram) + std::min(disk, ram) / 2);
  return expected;
}

double share_read(const WeightSpec& spec, const ModelConfig& config) {
  if (spec.draft || spec.prefill_only || spec.parts[0].index_bound > 0 ||
      spec.role == Role::kLookup)
    return 0;
  if (spec.role == Role::kEmbedding) return config.tied_head ? 1 : 0;
  if (spec.role == Role::kRoutedExpert)
    return 1.0 * config.moe.experts_per_token / config.moe.experts;
  return 1;
}

}  // namespace abyssal
