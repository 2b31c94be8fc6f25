// A mix's projection has only 24 rows, of 16384 floats each in V4-Flash. So blocks share its
// columns, and a second launch adds their sums and finishes each row's mix.
#include "backend/cuda/kernels/hyper_connections.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {
namespace {

constexpr int kMixedRows = 8;  // That share one reading of the projection.
constexpr int kLeastShare = 256;

// How many blocks share a row's columns. A decode step needs more of them to fill a device.
constexpr int most_shares(int rows) { return rows <= kMixedRows ? 64 : 16; }

struct Mixing {
  Tensor x;  // [rows, all streams side by side]
  StreamWeights weights;
  StreamSpec spec;
  Tensor mix;
  int share_columns;
  Tensor sums;  // [rows, shares, the mix's products and then the sum of squares]

  // A warp takes one product at a time, for all the rows.
  __device__ void project(int first_row, int share) const {
    const int rows = min(kMixedRows, x.rows - first_row);
    const int end = min((share + 1) * share_columns, x.width);
    for (int output = warp(); output < sums.width; output += warps()) {
      const float* factors = output < mix.width ? weights.projection.at(output) : nullptr;
      float own[kMixedRows] = {};
#pragma unroll 4
      for (int column = share * share_columns + lane(); column < end; column += kLanes) {
        const float factor = factors != nullptr ? factors[column] : 0;
#pragma unroll
        for (int i = 0; i < kMixedRows; ++i) {
          const float value = i < rows ? x.at(first_row + i)[column] : 0;
          own[i] = fmaf(value, factors != nullptr ? factor : value, own[i]);
        }
      }
#pragma unroll
      for (int i = 0; i < kMixedRows; ++i) {
        if (i >= rows) break;
        const float sum = warp_reduce(own[i], Sum());
        if (lane() == 0) sums.at(first_row + i, share)[output] = sum;
      }
    }
  }

  __device__ float total(int row, int output) const {
    float sum = 0;
#pragma unroll 8
    for (int share = 0; share < sums.heads; ++share) sum += sums.at(row, share)[output];
    return sum;
  }

  // For the whole block, whose thread 2n + i * n + j has `z` for element [i][j].
  __device__ float sinkhorn(float z) const {
    const int n = spec.streams;
    const int place = min(max(thread() - 2 * n, 0), n * n - 1);
    int turn = 0;
    // Combines the values of its row or column. Two arrays take turns, which saves a barrier.
    const auto across = [&](float value, bool column, const auto& combine) {
      float* all = shared_array<float>() + turn++ % 2 * threads();
      all[thread()] = value;
      __syncthreads();
      const float* line = all + 2 * n + (column ? place % n : place / n * n);
      float result = line[0];
      for (int k = 1; k < n; ++k) result = combine(result, line[column ? k * n : k]);
      return result;
    };
    float value = expf(z - across(z, false, Largest()));
    value = value / across(value, false, Sum()) + spec.epsilon;
    for (int step = 1; step < 2 * spec.iterations; ++step)
      value /= across(value, step % 2 == 1, Sum()) + spec.epsilon;
    return value;
  }

  // A thread for each number of the mix.
  __device__ void finish(int row) const {
    const int i = min(thread(), mix.width - 1);
    const int part = min(i / spec.streams, 2);
    const float rms =
        sqrtf(total(row, mix.width) / static_cast<float>(x.width) + spec.norm_epsilon);
    const float z = total(row, i) / rms * weights.scale.data[part] + weights.base.data[i];
    const float sigmoid = 1 / (1 + expf(-z));
    const float carried = mix.width > spec.streams ? sinkhorn(z) : 0;
    if (thread() < mix.width)
      mix.at(row)[i] = part == 0 ? sigmoid + spec.epsilon : part == 1 ? 2 * sigmoid : carried;
  }
};

// The grid is [tiles of rows, shares].
__global__ void __launch_bounds__(kLeastShare, 1)
    project_streams(const __grid_constant__ Mixing mixing) {
  mixing.project(static_cast<int>(blockIdx.x) * kMixedRows, static_cast<int>(blockIdx.y));
}

}  // namespace

int64_t mix_scratch_bytes(const Limits& limits) {
  const int64_t shares =
      std::max(kMixedRows * most_shares(kMixedRows), limits.rows * most_shares(limits.rows));
  return limits.mix_width > 0 ? 4 * shares * (limits.mix_width + 1) + Scratch::kSlack : 0;
}

void weigh_streams(const Stream& stream, Scratch scratch, Tensor streams,
                   const StreamWeights& weights, const StreamSpec& spec, Tensor mix) {
  const Tensor x{streams.data, streams.rows, 1, streams.heads * streams.width, streams.row_stride};
  const int share_columns = round_up(ceil_div(x.width, most_shares(x.rows)), kLeastShare);
  const int shares = ceil_div(x.width, share_columns);
  const int row_sums = shares * (mix.width + 1);
  const Tensor sums =
      Tensor::contiguous(scratch.take<float>(int64_t{x.rows} * row_sums), x.rows, row_sums);
  const Mixing mixing{x, weights, spec, mix, share_columns, sums.split_heads(shares)};
  stream.launch(project_streams,
                {dim3(ceil_div(x.rows, kMixedRows), shares), threads_for(x.width, kLeastShare)},
                mixing);
  const int threads = threads_for(mix.width);
  for_each_head(stream, x.rows, 1, threads, 2 * 4 * threads,
                [=] __device__(int row, int) { mixing.finish(row); });
}

void read_streams(const Stream& stream, Tensor streams, Tensor mix, Tensor out) {
  for_each_element(stream, out.rows, 1, out.width, [=] __device__(int row, int, int column) {
    float sum = 0;
    for (int i = 0; i < streams.heads; ++i)
      sum = fmaf(mix.at(row)[i], streams.at(row, i)[column], sum);
    out.at(row)[column] = sum;
  });
}

void write_streams(const Stream& stream, Tensor branch, Tensor mix, Tensor streams) {
  for_each_element(stream, branch.rows, 1, branch.width, [=] __device__(int row, int, int column) {
    const int n = streams.heads;
    const float* write = mix.at(row) + n;
    const float* carry = write + n;
    float before[kMaxStreams];
#pragma unroll
    for (int i = 0; i < kMaxStreams; ++i) before[i] = i < n ? streams.at(row, i)[column] : 0;
    for (int j = 0; j < n; ++j) {
      float sum = write[j] * branch.at(row)[column];
#pragma unroll
      for (int i = 0; i < kMaxStreams; ++i) {
        if (i < n) sum = fmaf(carry[i * n + j], before[i], sum);
      }
      streams.at(row, j)[column] = sum;
    }
  });
}

void recall(const Stream& stream, Tensor memory, Tensor weights, float epsilon, Tensor streams) {
  const int size = threads_for(streams.width / 4, 1024);
  for_each_head(stream, streams.rows, streams.heads, size, 0, [=] __device__(int row, int head) {
    float* x = streams.at(row, head);
    const float* key = memory.at(row, head);
    float squares = 0;
    float key_squares = 0;
    float product = 0;
    for (int i = thread(); i < streams.width; i += threads()) {
      squares = fmaf(x[i], x[i], squares);
      key_squares = fmaf(key[i], key[i], key_squares);
      product = fmaf(x[i] * key[i], weights.at(head)[i], product);
    }
    const auto width = static_cast<float>(streams.width);
    const float rms = sqrtf(block_reduce(squares, Sum()) / width + epsilon);
    const float key_rms = sqrtf(block_reduce(key_squares, Sum()) / width + epsilon);
    const float match = block_reduce(product, Sum()) / (rms * key_rms * sqrtf(width));
    const float root = sqrtf(fabsf(match) < 1e-6F ? 1e-6F : fabsf(match));  // A NaN stays one.
    const float gate = 1 / (1 + expf(-copysignf(root, match)));
    const float* value = memory.at(row, streams.heads);
    for (int i = thread(); i < streams.width; i += threads()) x[i] = fmaf(gate, value[i], x[i]);
  });
}

}  // namespace abyssal::cuda
