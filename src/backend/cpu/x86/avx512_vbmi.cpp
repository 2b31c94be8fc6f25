#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/avx512.h"
#include "backend/cpu/x86/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Avx512Vbmi<struct ThisFile>;

}  // namespace

const ProductTable kAvx512VbmiLookups = kLookupProducts<Isa>;
const KernelTable kAvx512VbmiTable = {.name = "avx512-vbmi",
                                      .integers = &kAvx512VnniIntegers,
                                      .floats = &kAvx512Floats,
                                      .trust = Trust::kRunOnHardware,
                                      .lookups = &kAvx512VbmiLookups};

}  // namespace abyssal::cpu
