#include "backend/cpu/instruction_sets.h"

#ifdef __x86_64__
#include "backend/cpu/x86/tables.h"
#endif

namespace abyssal::cpu {

std::vector<const KernelTable*> supported_tables() {
  std::vector<const KernelTable*> tables;
#ifdef __x86_64__
  // Every processor with these two has F16C as well, which older compilers can't ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return tables;
  tables.push_back(&kAvx2Table);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    tables.push_back(&kAvx512Table);
    if (__builtin_cpu_supports("avx512vnni")) tables.push_back(&kAvx512VnniTable);
  }
#endif
  return tables;
}

}  // namespace abyssal::cpu
