// The light operations of operations.h, with the same contracts.
#pragma once

#include <cmath>

#include "backend/cuda/kernels/inputs.h"
#include "backend/operations.h"

namespace abyssal::cuda {

// Comparisons, unlike fminf, keep a NaN.
__host__ __device__ inline float swiglu(float gate, float up, float limit) {
  const float x = gate > limit ? limit : gate;
  return x / (1 + expf(-x)) * (up > limit ? limit : up < -limit ? -limit : up);
}

// Pair i of a head of so many.
__host__ __device__ inline void rotate_pair(float* head, int i, int pairs, const float* angles,
                                            RopeLayout layout) {
  const bool interleaved = layout == RopeLayout::kInterleaved;
  float* first = head + (interleaved ? 2 * i : i);
  float* second = first + (interleaved ? 1 : pairs);
  const float cosine = angles[i];
  const float sine = angles[pairs + i];
  const float u = *first;
  const float v = *second;
  *first = u * cosine - v * sine;
  *second = u * sine + v * cosine;
}

void gather_rows(const Stream& stream, Tensor x, IndexTensor rows, Tensor out);
// sum[rows[i]] += x[i], in order. `rows` must not fall.
void add_to_rows(const Stream& stream, Tensor x, IndexTensor rows, Tensor sum);
void fill(const Stream& stream, float value, Tensor out);
void add(const Stream& stream, Tensor x, float factor, Tensor sum);
void silu_multiply(const Stream& stream, Tensor gate, Tensor up, float limit);
// Of each head. Unless `staged` is empty, the result goes there too.
void rms_norm(const Stream& stream, const Norm& norm, const Inputs& staged = {});
void layer_norm(const Stream& stream, Tensor x, Tensor weight, Tensor bias, float epsilon);
void hadamard(const Stream& stream, Tensor x);
void rope(const Stream& stream, Tensor x, Tensor angles, RopeLayout layout);

}  // namespace abyssal::cuda
