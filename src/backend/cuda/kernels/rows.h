// The light operations of operations.h, with the same contracts.
#pragma once

#include <cmath>

#include "backend/cuda/kernels/product.h"
#include "backend/specs.h"

namespace abyssal::cuda {

__host__ __device__ inline float silu(float x) { return x / (1 + expf(-x)); }

void embed(const Stream& stream, const Weights& table, IndexTensor tokens, Tensor out);
void gather_rows(const Stream& stream, Tensor x, IndexTensor rows, Tensor out);
void fill(const Stream& stream, float value, Tensor out);
void add(const Stream& stream, Tensor x, float factor, Tensor sum);
void silu_multiply(const Stream& stream, Tensor gate, Tensor up);
void rms_norm(const Stream& stream, Tensor x, Tensor weight, float epsilon, Tensor out);
void layer_norm(const Stream& stream, Tensor x, Tensor weight, Tensor bias, float epsilon);
void hadamard(const Stream& stream, Tensor x);
void rope(const Stream& stream, Tensor x, Tensor angles, RopeLayout layout);

}  // namespace abyssal::cuda
