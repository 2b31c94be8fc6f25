#pragma once

#include "backend/cpu/workers.h"
#include "backend/specs.h"
#include "core/tensor.h"

namespace abyssal::cpu {

// The input of a product: the floats themselves, and their int8 form if any weights need it.
class Inputs {
 public:
  static int64_t scratch_bytes(const Limits& limits) {
    const int64_t values = std::max(int64_t{limits.rows} * limits.input_width,
                                    int64_t{limits.expert_rows} * limits.stream_width);
    return values / kBlockColumns * int64_t{sizeof(QuantizedBlock)};
  }

  void reserve(const Limits& limits) { blocks_ = Mapping(scratch_bytes(limits)); }

  void stage(const Workers& workers, Tensor x, bool quantize) {
    x_ = x;
    if (!quantize) return;
    constexpr int kLeastCost = 16 * kBlockColumns;  // Fewer blocks take as long.
    workers.pool().run_rows(x.rows * x.heads, std::max(x.width, kLeastCost),
                            [&](int index) { round(workers, index % x.rows, index / x.rows); });
  }

  // For what was staged without quantising.
  void round(const Workers& workers, int row, int head) const {
    workers.integers().quantize(x_.at(row, head), x_.width, blocks(row, head));
  }

  const void* for_weights(const PackedMatrix& weights, int row, int head = 0) const {
    if (is_integer(weights.layout.format)) return blocks(row, head);
    return x_.at(row, head);
  }

  QuantizedBlock* blocks(int row, int head) const {
    return blocks_.as<QuantizedBlock>() +
           (int64_t{head} * x_.rows + row) * ceil_div(x_.width, kBlockColumns);
  }

 private:
  Tensor x_;
  Mapping blocks_;
};

}  // namespace abyssal::cpu
