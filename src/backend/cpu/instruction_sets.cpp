#include "backend/cpu/instruction_sets.h"

#ifdef __x86_64__
#include <cpuid.h>

#include "backend/cpu/x86/tables.h"
#endif

namespace abyssal::cpu {

std::vector<const KernelTable*> supported_tables() {
  std::vector<const KernelTable*> tables;
#ifdef __x86_64__
  // Every processor with these two has F16C as well, which older compilers can't ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return tables;
  tables.push_back(&kAvx2Table);
  // Nor can they ask about this.
  if (unsigned a = 0, b = 0, c = 0, d = 0;
      __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a >> 4 & 1) == 1)
    tables.push_back(&kAvxVnniTable);
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    tables.push_back(&kAvx512Table);
    if (__builtin_cpu_supports("avx512vnni")) tables.push_back(&kAvx512VnniTable);
  }
#endif
  return tables;
}

}  // namespace abyssal::cpu
