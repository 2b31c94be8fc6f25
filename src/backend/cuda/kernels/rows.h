// The light operations of operations.h, with the same contracts.
#pragma once

#include <cmath>

#include "backend/cuda/kernels/operand.h"
#include "backend/cuda/runtime.h"
#include "backend/specs.h"

namespace abyssal::cuda {

// Comparisons, unlike fminf, keep a NaN.
__host__ __device__ inline float swiglu(float gate, float up, float limit) {
  const float x = gate > limit ? limit : gate;
  return x / (1 + expf(-x)) * (up > limit ? limit : up < -limit ? -limit : up);
}

void gather_rows(const Stream& stream, Tensor x, IndexTensor rows, Tensor out);
void fill(const Stream& stream, float value, Tensor out);
void add(const Stream& stream, Tensor x, float factor, Tensor sum);
void silu_multiply(const Stream& stream, Tensor gate, Tensor up, float limit);
void rms_norm(const Stream& stream, Tensor x, Tensor weight, float epsilon, Tensor out);
void layer_norm(const Stream& stream, Tensor x, Tensor weight, Tensor bias, float epsilon);
void hadamard(const Stream& stream, Tensor x);
void rope(const Stream& stream, Tensor x, Tensor angles, RopeLayout layout);

}  // namespace abyssal::cuda
