// Takes the place of gpu.cu in a build without CUDA.
#include "backend/cuda/gpu.h"
#include "core/error.h"
#include "ops/gpu.h"

namespace abyssal::ops {

std::unique_ptr<Gpu> make_gpu(int /*ordinal*/) { fail(cuda::kNotBuilt); }

}  // namespace abyssal::ops
