#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

Inputs stage_inputs(const Stream& stream, Scratch& scratch, WeightFormat format, Tensor x,
                    Tensor up) {
  const Element element = Inputs::element_for(format);
  const int blocks = ceil_div(x.width, kBlockColumns);
  const int64_t block_bytes = Inputs::block_bytes(element);
  const int64_t row_bytes = x.heads * blocks * block_bytes;
  const Inputs inputs{scratch.take<std::byte>(x.rows * row_bytes), element, x.rows, row_bytes,
                      x.heads > 1 ? blocks * block_bytes : 0};
  for_each_element(
      stream, x.rows, x.heads, blocks * kBlockColumns, [=] __device__(int row, int head, int i) {
        float value = i < x.width ? x.at(row, head)[i] : 0;
        if (i < up.width) value = silu(value) * up.at(row, head)[i];
        std::byte* block = inputs.data + row * inputs.row_stride + head * inputs.head_stride +
                           i / kBlockColumns * block_bytes;
        if (element == Element::kInt8) {
          const float scale = float_of(ptx::warp_max(bits_of(value) & 0x7FFFFFFFU)) / 127;
          value *= inverse_scale(scale);
          if (lane() == 0) as<float>(block + kBlockColumns) = scale;
        }
        write(block, element, lane(), value);
      });
  return inputs;
}

}  // namespace abyssal::cuda
