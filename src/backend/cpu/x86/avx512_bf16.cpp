#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/avx512.h"
#include "backend/cpu/x86/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Avx512Bf16<struct ThisFile>;

}  // namespace

const KernelTable kAvx512Bf16Table = {"avx512-bf16", &kAvx512VnniIntegers, &kAvx512Floats,
                                      Trust::kRunOnHardware, &kBf16Products<Isa>};

}  // namespace abyssal::cpu
