#pragma once

#include "backend/cuda/kernels/caches.h"

namespace abyssal::cuda {

// Operations::compress. A row's rank and what is left must count all its sequence's rows.
void compress(const Stream& stream, const Records& cache, const Rows& rows, Tensor inputs,
              Tensor bias, Tensor out);

}  // namespace abyssal::cuda
