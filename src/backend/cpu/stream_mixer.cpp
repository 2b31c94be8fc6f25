#include "backend/cpu/stream_mixer.h"

#include <cmath>

#include "backend/cpu/tiling.h"
#include "backend/host/stream_mix.h"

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

void StreamMixer::read(Tensor streams, Tensor mix, Tensor out) const {
  workers_.pool().run_rows(out.rows, streams.heads * streams.width, [&](int row) {
    const float* inputs[kMaxStreams];
    for (int i = 0; i < streams.heads; ++i) inputs[i] = streams.at(row, i);
    float* const output = out.at(row);
    workers_.floats().sum_rows({inputs, streams.heads, &output, 1, mix.at(row), out.width});
  });
}

// From its second part on, a mix is a matrix with a row for the branch and one for each stream.
void StreamMixer::write(Tensor branch, Tensor mix, Tensor streams) const {
  const int count = streams.heads;
  workers_.pool().run_rows(branch.rows, count * streams.width, [&](int row) {
    float* rows[kMaxStreams + 1] = {branch.at(row)};
    for (int i = 0; i < count; ++i) rows[1 + i] = streams.at(row, i);
    workers_.floats().sum_rows(
        {rows, 1 + count, rows + 1, count, mix.at(row) + count, branch.width});
  });
}

}  // namespace abyssal::cpu
