#include "backend/cpu/x86/avx2.h"

#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Avx2<struct ThisFile>;

}  // namespace

const FloatKernels kAvx2Floats = kFloatKernels<Isa>;
const KernelTable kAvx2Table = {"avx2", &kIntegerKernels<Isa>, &kAvx2Floats, Trust::kRunOnHardware};

}  // namespace abyssal::cpu
