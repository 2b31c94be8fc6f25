#include "backend/cpu/arm/dotprod.h"
#include "backend/cpu/arm/integer_kernels.h"
#include "backend/cpu/arm/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Dotprod<struct ThisFile>;

}  // namespace

const IntegerKernels kDotprodIntegers = kArmIntegerKernels<Isa>;
const KernelTable kDotprodTable = {"dotprod", &kDotprodIntegers, &kNeonFloats};

}  // namespace abyssal::cpu
