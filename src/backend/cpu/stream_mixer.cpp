#include "backend/cpu/stream_mixer.h"

#include <cmath>

#include "backend/cpu/tiling.h"
#include "backend/host/streams.h"

namespace abyssal::cpu {
namespace {

constexpr int kSlices = 16;
constexpr int kRowsPerTask = 32;  // They share one reading of a slice of the projection.

}  // namespace

int64_t StreamMixer::scratch_bytes(const Limits& limits) {
  if (limits.mix_width == 0) return 0;
  return int64_t{limits.rows} * kSlices * (limits.mix_width + 1) * int64_t{sizeof(float)};
}

void StreamMixer::weigh(Tensor streams, const StreamWeights& weights, const StreamSpec& spec,
                        Tensor mix) const {
  const int width = streams.heads * streams.width;
  const int step = round_up(ceil_div(width, kSlices), kMaxVectorLanes);
  const int slices = ceil_div(width, step);
  const Tensor sums =
      Tensor::contiguous(sums_.as<float>(), mix.rows, slices * (mix.width + 1)).split_heads(slices);

  workers_.pool().run(ceil_div(mix.rows, kRowsPerTask) * slices, [&](int task, int) {
    const int row = task / slices * kRowsPerTask;
    const int first = task % slices * step;
    workers_.floats().dot_rows(
        {streams.at(row) + first, streams.row_stride, std::min(kRowsPerTask, mix.rows - row),
         weights.projection.data + first, weights.projection.row_stride, mix.width,
         std::min(step, width - first), sums.at(row, task % slices), sums.row_stride});
  });
  workers_.pool().run_rows(mix.rows, width, [&](int row) {
    float* total = sums.at(row);
    for (int slice = 1; slice < slices; ++slice) {
      for (int i = 0; i < sums.width; ++i) total[i] += sums.at(row, slice)[i];
    }
    const float rms = std::sqrt(total[mix.width] / static_cast<float>(width) + spec.norm_epsilon);
    for (int i = 0; i < mix.width; ++i) mix.at(row)[i] = total[i] / rms;
    finish_mix(weights, spec, {mix.at(row), mix.at(row) + mix.width});
  });
}

}  // namespace abyssal::cpu
