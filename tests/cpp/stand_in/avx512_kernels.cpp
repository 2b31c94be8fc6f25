// The AVX-512 kernels from their own source, built to run on any processor with AVX2.
#include "stand_in/intrinsics.h"

#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/avx512.h"
#include "stand_in/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Avx512<struct ThisFile>;

}  // namespace

const FloatKernels kAvx512FloatsStandIn = kFloatKernels<Isa>;
const KernelTable kAvx512StandIn = {"avx512 stand-in", &kIntegerKernels<Isa>,
                                    &kAvx512FloatsStandIn};

}  // namespace abyssal::cpu
