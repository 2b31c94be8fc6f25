// Takes the place of all CUDA code in a build without it.
#include "backend/cuda/gpu.h"
#include "core/error.h"
#include "ops/gpu.h"

namespace abyssal {
namespace {

[[noreturn]] void refuse() {
  fail(
      "device 'cuda' is not in this build, which found no NVIDIA GPU, or no nvcc that compiles for "
      "it: install the driver and the CUDA toolkit and build again, or set ABYSSAL_CUDA=ON");
}

}  // namespace

std::unique_ptr<Backend> cuda::make_backend(int /*ordinal*/, bool /*graphs*/) { refuse(); }
int cuda::count_devices() { refuse(); }
Ceilings cuda::measure_ceilings(int /*ordinal*/) { refuse(); }
std::unique_ptr<ops::Gpu> ops::make_gpu(int /*ordinal*/) { refuse(); }

}  // namespace abyssal
