#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/avx512.h"
#include "backend/cpu/x86/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Avx512Vnni<struct ThisFile>;

}  // namespace

const IntegerKernels kAvx512VnniIntegers = kIntegerKernels<Isa>;
const KernelTable kAvx512VnniTable = {"avx512-vnni", &kAvx512VnniIntegers, &kAvx512Floats,
                                      Trust::kRunOnHardware};

}  // namespace abyssal::cpu
