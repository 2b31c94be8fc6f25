// The same as avx512_kernels.cpp for the sets with a fused dot product. The two compile side by
// side.
#include "stand_in/intrinsics.h"

#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/avx2.h"
#include "backend/cpu/x86/avx512.h"
#include "backend/cpu/x86/tables.h"
#include "stand_in/tables.h"
#include "stand_in/tiles.h"

namespace abyssal::cpu {
namespace {

using Isa = Avx512Vnni<struct ThisFile>;

}  // namespace

const KernelTable kAvxVnniStandIn = {"avx-vnni stand-in", &kIntegerKernels<AvxVnni<ThisFile>>,
                                     &kAvx2Floats};
const KernelTable kAvx512VnniStandIn = {"avx512-vnni stand-in", &kIntegerKernels<Isa>,
                                        &kAvx512FloatsStandIn};
const KernelTable kAvx512VbmiStandIn = {.name = "avx512-vbmi stand-in",
                                        .integers = &kIntegerKernels<Isa>,
                                        .floats = &kAvx512FloatsStandIn,
                                        .lookups = &kLookupProducts<Avx512Vbmi<ThisFile>>};
const KernelTable kAvx512Bf16StandIn = {"avx512-bf16 stand-in", &kIntegerKernels<Isa>,
                                        &kAvx512FloatsStandIn, Trust::kEmulatedOnly,
                                        &kBf16Products<Avx512Bf16<ThisFile>>};
const KernelTable kAmxStandIn = {"amx stand-in", &kIntegerKernels<Isa>, &kAvx512FloatsStandIn,
                                 Trust::kEmulatedOnly, &kTileProducts<AmxStandIn<ThisFile>>};

}  // namespace abyssal::cpu
