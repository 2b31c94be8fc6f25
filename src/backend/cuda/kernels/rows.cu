#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/staging.h"

namespace abyssal::cuda {
namespace {

// For the whole block.
template <typename Term>
__device__ float mean_of(const float* values, int count, const Term& term) {
  float sum = 0;
  for (int i = thread(); i < count; i += threads()) sum += term(values[i]);
  return block_reduce(sum, Sum()) / static_cast<float>(count);
}

// Calls use(i, load(i)) for each i below `count`. One block has a whole row, so its time is that of
// its loads, unless several are under way.
template <typename Load, typename Use>
__device__ void for_each_loaded(int count, const Load& load, const Use& use) {
  constexpr int kAhead = 4;
  for (int first = thread(); first < count; first += kAhead * threads()) {
    float values[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) values[i] = load(first + i * threads());
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i * threads() < count) use(first + i * threads(), values[i]);
    }
  }
}

// A thread reads back only what it wrote itself.
__device__ void norm_head(const Norm& norm, const Inputs& staged, int row, int head) {
  const Tensor& x = norm.x;
  float squares = 0;
  for_each_loaded(
      x.width,
      [&](int i) {
        return value_or_zero(x, row, head, i) + value_or_zero(norm.addend, row, head, i);
      },
      [&](int i, float value) {
        if (norm.addend.width > 0) x.at(row, head)[i] = value;
        squares += value * value;
      });
  const float rms =
      sqrtf(block_reduce(squares, Sum()) / static_cast<float>(x.width) + norm.epsilon);
  for_each_loaded(
      max(x.width, staged.width),
      [&](int i) { return i < x.width ? x.at(row, head)[i] / rms * norm.weight.data[i] : 0; },
      [&](int i, float value) {
        if (i < x.width) norm.out.at(row, head)[i] = value;
        if (staged.width > 0) stage(staged, row, head, i, value);
      });
}

int threads_to_norm(int width) { return threads_for(width / 4, 1024); }

}  // namespace

void gather_rows(const Stream& stream, Tensor x, IndexTensor rows, Tensor out) {
  for_each_element(stream, out.rows, 1, out.width, [=] __device__(int row, int, int i) {
    out.at(row)[i] = x.at(*rows.at(row))[i];
  });
}

void add_to_rows(const Stream& stream, Tensor x, IndexTensor rows, Tensor sum) {
  for_each_element(stream, x.rows, 1, x.width, [=] __device__(int first, int, int column) {
    const int row = *rows.at(first);
    if (first > 0 && *rows.at(first - 1) == row) return;
    float total = sum.at(row)[column];
    for (int i = first; i < x.rows && *rows.at(i) == row; ++i) total += x.at(i)[column];
    sum.at(row)[column] = total;
  });
}

void fill(const Stream& stream, float value, Tensor out) {
  for_each_head(stream, out.rows, 1, threads_for(out.width), 0, [=] __device__(int row, int) {
    for (int i = thread(); i < out.width; i += threads()) out.at(row)[i] = value;
  });
}

void add(const Stream& stream, Tensor x, float factor, Tensor sum) {
  for_each_element(stream, sum.rows, 1, sum.width, [=] __device__(int row, int, int i) {
    sum.at(row)[i] += factor * x.at(row)[i];
  });
}

void silu_multiply(const Stream& stream, Tensor gate, Tensor up, float limit) {
  for_each_element(stream, gate.rows, 1, gate.width, [=] __device__(int row, int, int i) {
    gate.at(row)[i] = swiglu(gate.at(row)[i], up.at(row)[i], limit);
  });
}

void rms_norm(const Stream& stream, const Norm& norm, const Inputs& staged) {
  for_each_head(stream, norm.x.rows, norm.x.heads, threads_to_norm(norm.x.width), 0,
                [=] __device__(int row, int head) { norm_head(norm, staged, row, head); });
}

void layer_norm(const Stream& stream, Tensor x, Tensor weight, Tensor bias, float epsilon) {
  for_each_head(stream, x.rows, 1, threads_to_norm(x.width), 0, [=] __device__(int row, int) {
    float* values = x.at(row);
    const float mean = mean_of(values, x.width, [](float v) { return v; });
    const float variance =
        mean_of(values, x.width, [&](float v) { return (v - mean) * (v - mean); });
    for (int i = thread(); i < x.width; i += threads())
      values[i] = (values[i] - mean) / sqrtf(variance + epsilon) * weight.data[i] + bias.data[i];
  });
}

void hadamard(const Stream& stream, Tensor x) {
  const int size = x.width & -x.width;
  const float factor = 1 / std::sqrt(static_cast<float>(size));
  for_each_head(stream, x.rows, x.heads, threads_for(x.width / 2), 4 * x.width,
                [=] __device__(int row, int head) {
                  auto* values = shared_array<float>();
                  for (int i = thread(); i < x.width; i += threads())
                    values[i] = x.at(row, head)[i] * factor;
                  for (int gap = 1; gap < size; gap *= 2) {
                    __syncthreads();
                    for (int pair = thread(); pair < x.width / 2; pair += threads()) {
                      const int i = 2 * pair - (pair & (gap - 1));
                      const float sum = values[i] + values[i + gap];
                      values[i + gap] = values[i] - values[i + gap];
                      values[i] = sum;
                    }
                  }
                  __syncthreads();
                  for (int i = thread(); i < x.width; i += threads())
                    x.at(row, head)[i] = values[i];
                });
}

void rope(const Stream& stream, Tensor x, Tensor angles, RopeLayout layout) {
  const int pairs = x.width / 2;
  for_each_element(stream, x.rows, 1, x.heads * pairs, [=] __device__(int row, int, int index) {
    rotate_pair(x.at(row, index / pairs), index % pairs, pairs, angles.at(row), layout);
  });
}

}  // namespace abyssal::cuda
