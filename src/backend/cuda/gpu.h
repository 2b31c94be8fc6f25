// The way to a GPU, for code that must build without CUDA. In such a build these say so.
#pragma once

#include "abyssal/benchmark.h"
#include "backend/backend.h"

namespace abyssal::cuda {

constexpr const char* kNotBuilt =
    "device 'cuda' is not in this build, which found no NVIDIA GPU, or no nvcc that compiles for "
    "it: install the driver and the CUDA toolkit and build again, or set ABYSSAL_CUDA=ON";

int count_devices();  // At least one.
std::unique_ptr<Backend> make_backend(int ordinal, bool graphs = true);

// Float32 stands for BF16, which attention and all but exact products run in.
Ceilings measure_ceilings(int ordinal);

}  // namespace abyssal::cuda
