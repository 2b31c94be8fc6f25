#pragma once

#include <vector>

#include "backend/cpu/kernel_table.h"

namespace abyssal::cpu {

// The tables that this CPU and its operating system can run, slowest first.
std::vector<const KernelTable*> supported_tables();

}  // namespace abyssal::cpu
