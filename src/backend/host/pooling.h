#pragma once

namespace abyssal {

// One token's part in a compressed record: `values`, weighed by softmax(gates + bias).
struct PooledInput {
  const float* values;
  const float* gates;
  const float* bias;
};

}  // namespace abyssal
