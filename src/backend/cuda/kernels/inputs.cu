#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

Inputs stage_inputs(const Stream& stream, Scratch& scratch, WeightFormat format, Tensor x,
                    Tensor up, float limit) {
  const Element element = Inputs::element_for(format);
  const int blocks = ceil_div(x.width, kBlockColumns);
  const int64_t block_bytes = Inputs::block_bytes(element);
  const int64_t row_bytes = x.heads * blocks * block_bytes;
  const Inputs inputs{scratch.take<std::byte>(x.rows * row_bytes), x.rows, row_bytes,
                      x.heads > 1 ? blocks * block_bytes : 0};
  const bool has_minima = traits(format).minima.bits > 0;
  for_each_element(
      stream, x.rows, x.heads, blocks * kBlockColumns, [=] __device__(int row, int head, int i) {
        float value = i < x.width ? x.at(row, head)[i] : 0;
        if (i < up.width) value = swiglu(value, up.at(row, head)[i], limit);
        std::byte* block = inputs.data + row * inputs.row_stride + head * inputs.head_stride +
                           i / kBlockColumns * block_bytes;
        if (!Inputs::has_scale(element)) return write(block, element, lane(), value);

        float* after = &as<float>(block + Inputs::code_bytes(element));
        const float largest_code = element == Element::kInt8 ? 127 : 0x1p15F;
        const float scale = float_of(ptx::warp_max(bits_of(value) & 0x7FFFFFFFU)) / largest_code;
        if (lane() == 0) after[0] = scale;
        value *= inverse_scale(scale);
        write(block, element, lane(), value);
        if (element == Element::kF16)
          write(block, element, kBlockColumns + lane(), value - from_f16(to_f16(value)));
        if (has_minima) {
          constexpr int kHalf = kBlockColumns / 2;
          const float sum = warp_reduce<kHalf>(static_cast<float>(round_to_int(value)), Sum());
          if (lane() % kHalf == 0) after[1 + lane() / kHalf] = sum * scale;
        }
      });
  return inputs;
}

}  // namespace abyssal::cuda
