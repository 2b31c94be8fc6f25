#include "backend/cpu/x86/avx512.h"

#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Avx512<struct ThisFile>;

}  // namespace

const FloatKernels kAvx512Floats = kFloatKernels<Isa>;
const KernelTable kAvx512Table = {"avx512", &kIntegerKernels<Isa>, &kAvx512Floats,
                                  Trust::kRunOnHardware};

}  // namespace abyssal::cpu
