#pragma once

#include <vector>

#include "backend/cpu/kernel_table.h"

namespace abyssal::cpu {

// The tables that this CPU and its operating system can run, slowest first. AMX needs a permission
// that lasts as long as the process and makes its signal stacks grow, so it can be left out.
std::vector<const KernelTable*> supported_tables(bool with_amx = true);

// Zen 5 decodes 8% faster with two streams of weights to a thread. Intel's servers want four.
bool prefers_two_streams();

}  // namespace abyssal::cpu
