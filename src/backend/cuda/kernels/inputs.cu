#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/staging.h"

namespace abyssal::cuda {

Inputs Inputs::take(Scratch& scratch, WeightFormat format, int rows, int heads, int width) {
  const Element element = element_for(format);
  const int64_t head_bytes = int64_t{ceil_div(width, kBlockColumns)} * block_bytes(element);
  return {scratch.take<std::byte>(head_bytes * heads * rows),
          rows,
          padded_width(width),
          element,
          traits(format).minima.bits > 0,
          heads * head_bytes,
          heads > 1 ? head_bytes : 0};
}

void stage_inputs(const Stream& stream, const Inputs& inputs, Tensor x, Tensor up, float limit) {
  for_each_element(stream, x.rows, x.heads, inputs.width, [=] __device__(int row, int head, int i) {
    const float value = value_or_zero(x, row, head, i);
    stage(inputs, row, head, i, i < up.width ? swiglu(value, up.at(row, head)[i], limit) : value);
  });
}

Inputs stage_inputs(const Stream& stream, Scratch& scratch, WeightFormat format, Tensor x) {
  const Inputs inputs = Inputs::take(scratch, format, x.rows, x.heads, x.width);
  stage_inputs(stream, inputs, x);
  return inputs;
}

}  // namespace abyssal::cuda
