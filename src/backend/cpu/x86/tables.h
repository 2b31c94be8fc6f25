#pragma once

#include "backend/cpu/kernel_table.h"

namespace abyssal::cpu {

extern const KernelTable kAvx2Table;
extern const KernelTable kAvx512Table;
extern const KernelTable kAvx512VnniTable;

extern const FloatKernels kAvx512Floats;  // In both AVX-512 tables.

}  // namespace abyssal::cpu
