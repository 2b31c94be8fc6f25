#include "backend/cpu/instruction_sets.h"

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "backend/cpu/x86/tables.h"
#elif defined(__aarch64__)
#include <sys/auxv.h>

#include "backend/cpu/arm/tables.h"
#endif

namespace abyssal::cpu {

#ifdef __x86_64__
namespace {

// Older compilers can't ask about the features of leaf 7.
struct Leaf7 {
  explicit Leaf7(unsigned subleaf) { __get_cpuid_count(7, subleaf, &eax, &ebx, &ecx, &edx); }

  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
};

bool has_avx_vnni() { return (Leaf7(1).eax >> 4 & 1) == 1; }

// Linux saves the tile registers only for a process that has asked.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  const bool has_tiles_and_int8 = (Leaf7(0).edx >> 24 & 3) == 3;
  return has_tiles_and_int8 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace
#endif

std::vector<const KernelTable*> supported_tables([[maybe_unused]] bool with_amx) {
  std::vector<const KernelTable*> tables;
#ifdef __x86_64__
  // Every processor with these two has F16C as well, which older compilers can't ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return tables;
  tables.push_back(&kAvx2Table);
  if (has_avx_vnni()) tables.push_back(&kAvxVnniTable);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return tables;
  tables.push_back(&kAvx512Table);
  if (!__builtin_cpu_supports("avx512vnni")) return tables;
  tables.push_back(&kAvx512VnniTable);
  if (__builtin_cpu_supports("avx512bf16")) tables.push_back(&kAvx512Bf16Table);
  if (!__builtin_cpu_supports("avx512vbmi")) return tables;
  tables.push_back(&kAvx512VbmiTable);
  if (with_amx && may_use_amx()) tables.push_back(&kAmxTable);
#elif defined(__aarch64__)
  constexpr unsigned long kI8mmAndBf16 = HWCAP2_I8MM | HWCAP2_BF16;
  tables.push_back(&kNeonTable);
  if ((getauxval(AT_HWCAP) & HWCAP_ASIMDDP) == 0) return tables;
  const bool has_i8mm = (getauxval(AT_HWCAP2) & kI8mmAndBf16) == kI8mmAndBf16;
#ifdef ABYSSAL_KLEIDIAI
  tables.push_back(has_i8mm ? &kKleidiI8mmTable : &kKleidiDotprodTable);
#endif
  tables.push_back(&kDotprodTable);
  if (has_i8mm) tables.insert(tables.end(), {&kI8mmTable, &kI8mmBf16Table});
#endif
  return tables;
}

bool prefers_two_streams() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

}  // namespace abyssal::cpu
