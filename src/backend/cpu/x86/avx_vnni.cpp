#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/avx2.h"
#include "backend/cpu/x86/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = AvxVnni<struct ThisFile>;

}  // namespace

const KernelTable kAvxVnniTable = {"avx-vnni", &kIntegerKernels<Isa>, &kAvx2Floats,
                                   Trust::kRunOnHardware};

}  // namespace abyssal::cpu
