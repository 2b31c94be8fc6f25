#include "backend/cpu/x86/amx.h"

#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/tables.h"

namespace abyssal::cpu {
namespace {

using Isa = Amx<struct ThisFile>;

}  // namespace

const KernelTable kAmxTable = {"amx",           &kAvx512VnniIntegers, &kAvx512Floats,
                               Trust::kUntimed, &kTileProducts<Isa>,  &kAvx512VbmiLookups};

}  // namespace abyssal::cpu
