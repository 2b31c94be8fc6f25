#include "backend/cpu/arm/integer_kernels.h"
#include "backend/cpu/arm/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Neon<struct ThisFile>;

}  // namespace

const FloatKernels kNeonFloats = kFloatKernels<Isa>;
const KernelTable kNeonTable = {"neon", &kArmIntegerKernels<Isa>, &kNeonFloats};

}  // namespace abyssal::cpu
