#pragma once

#include "backend/cpu/kernel_table.h"

namespace abyssal::cpu {

extern const KernelTable kNeonTable;
extern const KernelTable kDotprodTable;
extern const KernelTable kI8mmTable;
extern const KernelTable kI8mmBf16Table;
// Only in a build with KleidiAI.
extern const KernelTable kKleidiDotprodTable;
extern const KernelTable kKleidiI8mmTable;

// Later tables share these.
extern const FloatKernels kNeonFloats;
extern const IntegerKernels kDotprodIntegers;
extern const IntegerKernels kI8mmIntegers;

}  // namespace abyssal::cpu
