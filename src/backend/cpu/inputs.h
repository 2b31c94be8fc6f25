#pragma once

#include "backend/cpu/workers.h"
#include "backend/specs.h"
#include "core/tensor.h"

namespace abyssal::cpu {

// The input of a product: the floats themselves, and their int8 form if any weights need it.
class Inputs {
 public:
  static int64_t scratch_bytes(const Limits& limits) {
    return int64_t{limits.rows} * limits.input_width / kBlockColumns * sizeof(QuantizedBlock);
  }

  void reserve(const Limits& limits) { blocks_ = Mapping(scratch_bytes(limits)); }

  void stage(const Workers& workers, Tensor x, bool quantize) {
    x_ = x;
    if (!quantize) return;
    workers.pool().run_rows(x.rows * x.heads, x.width, [&](int index) {
      const int row = index % x.rows;
      const int head = index / x.rows;
      workers.integers().quantize(x.at(row, head), x.width, blocks(row, head));
    });
  }

  const void* for_weights(const PackedMatrix& weights, int row, int head = 0) const {
    if (is_integer(weights.layout.format)) return blocks(row, head);
    return x_.at(row, head);
  }

 private:
  QuantizedBlock* blocks(int row, int head) const {
    return blocks_.as<QuantizedBlock>() +
           (int64_t{head} * x_.rows + row) * ceil_div(x_.width, kBlockColumns);
  }

  Tensor x_;
  Mapping blocks_;
};

}  // namespace abyssal::cpu
