#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "backend/cpu/instruction_sets.h"

namespace abyssal::cpu {

extern const FloatKernels kAvx512FloatsStandIn;
extern const KernelTable kAvxVnniStandIn;
extern const KernelTable kAvx512StandIn;
extern const KernelTable kAvx512VnniStandIn;
extern const KernelTable kAvx512VbmiStandIn;
extern const KernelTable kAvx512Bf16StandIn;
extern const KernelTable kAmxStandIn;

// Every kernel table: for real where this CPU can run it, and otherwise through its stand-in.
inline std::vector<const KernelTable*> tables_under_test() {
  std::vector<const KernelTable*> tables = supported_tables();
#if defined(__x86_64__) && !defined(ABYSSAL_SANITIZE)
  if (tables.empty()) return tables;
  for (const KernelTable* stand_in : {&kAvxVnniStandIn, &kAvx512StandIn, &kAvx512VnniStandIn,
                                      &kAvx512Bf16StandIn, &kAvx512VbmiStandIn, &kAmxStandIn}) {
    const auto is_real = [&](const KernelTable* table) {
      return std::string(table->name) + " stand-in" == stand_in->name;
    };
    if (std::ranges::none_of(tables, is_real)) tables.push_back(stand_in);
  }
#endif
  return tables;
}

}  // namespace abyssal::cpu
