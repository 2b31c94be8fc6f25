#pragma once

#include "backend/cpu/kernel_table.h"
#include "backend/cpu/kernels/vector.h"

namespace abyssal::cpu {

// Calls body(index, bytes) for whole vectors of floats, then once for what is left.
template <typename Isa, typename Body>
ABYSSAL_INLINE void for_each_vector(int count, const Body& body) {
  int i = 0;
  for (; i + Isa::kLanes <= count; i += Isa::kLanes) body(i, sizeof(typename Isa::F));
  if (i < count) body(i, (count - i) * sizeof(float));
}

template <typename F>
ABYSSAL_INLINE F read_part(const float* memory, size_t bytes) {
  F values{};
  __builtin_memcpy(&values, memory, bytes);
  return values;
}

template <typename Isa>
void rms_norm(const float* x, const float* weight, int count, float epsilon, float* out) {
  using F = typename Isa::F;
  F squares{};
  for_each_vector<Isa>(count, [&](int i, size_t bytes) {
    const F values = read_part<F>(x + i, bytes);
    squares = Isa::fma(values, values, squares);
  });
  float sum = 0;
  for (int lane = 0; lane < Isa::kLanes; ++lane) sum += squares[lane];
  const float factor = 1 / __builtin_sqrtf(sum / static_cast<float>(count) + epsilon);
  for (int i = 0; i < count; ++i) out[i] = x[i] * factor * weight[i];
}

template <typename Isa>
void silu_multiply(float* gate, const float* up, int count, float limit) {
  using F = typename Isa::F;
  const F most = splat<F>(limit);
  for_each_vector<Isa>(count, [&](int i, size_t bytes) {
    const F x = lesser(read_part<F>(gate + i, bytes), most);
    const F y = greater(lesser(read_part<F>(up + i, bytes), most), -most);
    const F result = x / (1 + exp<Isa>(lesser(-x, splat<F>(60.0F)))) * y;
    __builtin_memcpy(gate + i, &result, bytes);
  });
}

template <typename Isa>
void pool_inputs(const PooledInput* inputs, int count, int width, float* out) {
  using F = typename Isa::F;
  for_each_vector<Isa>(width, [&](int c, size_t bytes) ABYSSAL_INLINE_LAMBDA {
    F logits[kMaxPooledInputs];
    F largest = splat<F>(-__builtin_inff());
    for (int i = 0; i < count; ++i) {
      logits[i] =
          read_part<F>(inputs[i].gates + c, bytes) + read_part<F>(inputs[i].bias + c, bytes);
      largest = greater(largest, logits[i]);
    }
    F total{};
    F sum{};
    for (int i = 0; i < count; ++i) {
      const F weight = exp<Isa>(logits[i] - largest);
      total += weight;
      sum = Isa::fma(weight, read_part<F>(inputs[i].values + c, bytes), sum);
    }
    sum /= total;
    __builtin_memcpy(out + c, &sum, bytes);
  });
}

template <typename Isa>
void add_scaled(const float* terms, float weight, int count, bool first, float* sums) {
  using F = typename Isa::F;
  for_each_vector<Isa>(count, [&](int i, size_t bytes) ABYSSAL_INLINE_LAMBDA {
    const F sum =
        (first ? F{} : read_part<F>(sums + i, bytes)) + read_part<F>(terms + i, bytes) * weight;
    __builtin_memcpy(sums + i, &sum, bytes);
  });
}

template <typename Isa>
void add_rectified(const float* products, const float* weights, int heads, float* out) {
  using F = typename Isa::F;
  F sums[kTileKeys / Isa::kLanes];
  __builtin_memcpy(sums, out, sizeof sums);
  for (int head = 0; head < heads; ++head) {
    ABYSSAL_UNROLL
    for (F& sum : sums) {
      sum = Isa::fma(greater(read<F>(products), F{}), splat<F>(weights[head]), sum);
      products += Isa::kLanes;
    }
  }
  __builtin_memcpy(out, sums, sizeof sums);
}

}  // namespace abyssal::cpu
