#pragma once

#include "backend/cpu/kernel_table.h"

namespace abyssal::cpu {

extern const KernelTable kAvx2Table;
extern const KernelTable kAvxVnniTable;
extern const KernelTable kAvx512Table;
extern const KernelTable kAvx512VnniTable;

// Each is in the table with VNNI too.
extern const FloatKernels kAvx2Floats;
extern const FloatKernels kAvx512Floats;

}  // namespace abyssal::cpu
