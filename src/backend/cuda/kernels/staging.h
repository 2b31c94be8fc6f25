// How any kernel that makes a product's input can round it on the way.
#pragma once

#include "backend/cuda/kernels/inputs.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

// For a whole warp, whose columns are one block. Past a row's end, values must be zeros.
__device__ inline void stage(const Inputs& inputs, int row, int head, int column, float value) {
  const Element element = inputs.element;
  std::byte* block = inputs.data + row * inputs.row_stride + head * inputs.head_stride +
                     column / kBlockColumns * Inputs::block_bytes(element);
  if (element == Element::kF32) {
    (&as<float>(block))[lane()] = value;
    return;
  }
  if (element == Element::kBf16) return write(block, Element::kBf16, lane(), value);

  float* after = &as<float>(block + Inputs::code_bytes(element));
  const float largest_code = element == Element::kInt8 ? 127 : 0x1p15F;
  const float scale = float_of(ptx::warp_max(bits_of(value) & 0x7FFFFFFFU)) / largest_code;
  if (lane() == 0) after[0] = scale;
  value *= inverse_scale(scale);
  if (element == Element::kF16) {
    write(block, Element::kF16, lane(), value);
    return write(block, Element::kF16, kBlockColumns + lane(), value - from_f16(to_f16(value)));
  }
  write(block, Element::kInt8, lane(), value);
  if (!inputs.has_sums) return;
  constexpr int kHalf = kBlockColumns / 2;
  const float sum = warp_reduce<kHalf>(static_cast<float>(round_to_int(value)), Sum());
  if (lane() % kHalf == 0) after[1 + lane() / kHalf] = sum * scale;
}

__device__ inline float value_or_zero(const Tensor& x, int row, int head, int column) {
  return column < x.width ? x.at(row, head)[column] : 0;
}

}  // namespace abyssal::cuda
