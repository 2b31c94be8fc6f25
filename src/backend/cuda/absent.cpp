// Takes the place of the CUDA back end in a build without it.
#include "backend/cuda/gpu.h"
#include "core/error.h"

namespace abyssal::cuda {

std::unique_ptr<Backend> make_backend(int /*ordinal*/, bool /*graphs*/) { fail(kNotBuilt); }
int count_devices() { fail(kNotBuilt); }
Ceilings measure_ceilings(int /*ordinal*/) { fail(kNotBuilt); }

}  // namespace abyssal::cuda
