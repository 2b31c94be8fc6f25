#include "backend/cuda/offload/timing.h"

#include <algorithm>
#include <numeric>

#include "core/stopwatch.h"

namespace abyssal::cuda {
namespace {

constexpr int kBusyRows = 64;

// The first try also pays for page faults and for loading kernels.
template <typename Work>
double best_of_three(const Work& work) {
  double least = INFINITY;
  for (int attempt = 0; attempt < 3; ++attempt)
    least = std::min(least, seconds_taken([&] { work(attempt); }));
  return least;
}

// Rows of zeros in RAM, each of which chooses the same `slots` experts.
class Trial {
 public:
  Trial(const OffloadedLayer& layer, int rows, int slots)
      : layer_(layer),
        rows_(rows),
        slots_(slots),
        values_(2L * rows * layer.device.like[0].layout.columns),
        experts_(int64_t{rows} * slots),
        weights_(experts_.size(), 1) {}

  ExpertWork from(int first_expert) {
    for (int i = 0; int32_t & expert : experts_)
      expert = (first_expert + i++ % slots_) % layer_.device.count;
    return {rows(0),
            {IndexTensor::contiguous(experts_.data(), rows_, slots_),
             Tensor::contiguous(weights_.data(), rows_, slots_)},
            layer_.experts};
  }

  // For one expert. Each try takes others, which no cache holds.
  double seconds_on(Backend& host) {
    return best_of_three([&](int attempt) {
             const ExpertWork work = from(attempt * slots_);
             host.begin_experts(work);
             host.finish_experts(work, rows(rows_));
           }) /
           slots_;
  }

 private:
  Tensor rows(int64_t first) {
    const int width = layer_.device.like[0].layout.columns;
    return Tensor::contiguous(values_.data() + first * width, rows_, width);
  }

  const OffloadedLayer& layer_;
  int rows_;
  int slots_;
  std::vector<float> values_;  // The inputs, and then the results.
  std::vector<int32_t> experts_;
  std::vector<float> weights_;
};

}  // namespace

ExpertRates time_experts(Backend& host, Link& link, Streamer& streamer, const Workbench& bench,
                         const Limits& limits, const OffloadedLayer& layer) {
  const int slots = std::min(limits.experts_per_token, layer.device.count);
  const int rows = std::min(kBusyRows, limits.rows);
  ExpertRates rates;
  rates.cpu_read = Trial(layer, 1, slots).seconds_on(host);
  Trial busy(layer, rows, slots);
  rates.cpu_row = busy.seconds_on(host) / rows;

  std::vector<int> wave(std::min(slots, streamer.wave_size(layer)));
  std::iota(wave.begin(), wave.end(), 0);
  const auto size = static_cast<int>(wave.size());
  rates.copy = best_of_three([&](int attempt) {
                 for (const int turn : wave)
                   layer.send(link, (attempt * size + turn) % layer.device.count,
                              streamer.place_of(layer, turn));
                 link.stream().synchronize();
               }) /
               size;

  const ExpertWork work = busy.from(0);
  const int64_t floats = int64_t{rows} * work.x.width;
  const Memory memory = allocate_on(bench.stream.device(), 8 * floats);
  bench.stream.zero(memory.get(), 8 * floats);
  const Tensor both =
      Tensor::contiguous(reinterpret_cast<float*>(memory.get()), 2 * rows, work.x.width);
  const double streamed = best_of_three([&](int) {  // One wave, so nothing overlaps.
    streamer.plan(layer, work, wave);
    streamer.run(bench, layer, both.first_rows(rows), both.slice_rows(rows, rows));
    bench.stream.synchronize();
  });
  rates.gpu_row = std::max(streamed / size - rates.copy, 0.0) / rows;
  return rates;
}

}  // namespace abyssal::cuda
