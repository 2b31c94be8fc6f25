#pragma once

#include <vector>

#include "backend/cpu/instruction_sets.h"

namespace abyssal::cpu {

extern const KernelTable kAvx512StandIn;
extern const KernelTable kAvx512VnniStandIn;

// Every kernel table: for real where this CPU can run it, and otherwise through its stand-in.
inline std::vector<const KernelTable*> tables_under_test() {
  std::vector<const KernelTable*> tables = supported_tables();
#ifdef __x86_64__
  if (tables.size() == 1) tables.push_back(&kAvx512StandIn);
  if (tables.size() == 2) tables.push_back(&kAvx512VnniStandIn);
#endif
  return tables;
}

}  // namespace abyssal::cpu
