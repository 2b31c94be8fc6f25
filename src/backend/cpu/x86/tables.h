#pragma once

#include "backend/cpu/kernel_table.h"

namespace abyssal::cpu {

extern const KernelTable kAvx2Table;
extern const KernelTable kAvxVnniTable;
extern const KernelTable kAvx512Table;
extern const KernelTable kAvx512VnniTable;
extern const KernelTable kAvx512VbmiTable;
extern const KernelTable kAvx512Bf16Table;
extern const KernelTable kAmxTable;

// Later tables share these.
extern const FloatKernels kAvx2Floats;
extern const FloatKernels kAvx512Floats;
extern const IntegerKernels kAvx512VnniIntegers;
extern const ProductTable kAvx512VbmiLookups;

}  // namespace abyssal::cpu
