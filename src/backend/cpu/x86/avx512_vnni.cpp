#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/avx512.h"
#include "backend/cpu/x86/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Avx512Vnni<struct ThisFile>;

}  // namespace

const KernelTable kAvx512VnniTable = {"avx512-vnni", &kIntegerKernels<Isa>, &kAvx512Floats};

}  // namespace abyssal::cpu
