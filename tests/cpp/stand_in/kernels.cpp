// The newer kernels from their own source, built to run on any processor with AVX2.
#include "stand_in/intrinsics.h"

#include "backend/cpu/kernels/tables.h"
#include "backend/cpu/x86/avx2.h"
#include "backend/cpu/x86/avx512.h"
#include "backend/cpu/x86/tables.h"
#include "stand_in/tables.h"
#include "stand_in/tiles.h"

namespace abyssal::cpu {
namespace {

using Isa = Avx512<struct ThisFile>;
using VnniIsa = Avx512Vnni<ThisFile>;

}  // namespace

const KernelTable kAvxVnniStandIn = {"avx-vnni stand-in", &kIntegerKernels<AvxVnni<ThisFile>>,
                                     &kAvx2Floats};
const KernelTable kAvx512StandIn = {"avx512 stand-in", &kIntegerKernels<Isa>, &kFloatKernels<Isa>};
const KernelTable kAvx512VnniStandIn = {"avx512-vnni stand-in", &kIntegerKernels<VnniIsa>,
                                        &kFloatKernels<Isa>};
const KernelTable kAvx512VbmiStandIn = {.name = "avx512-vbmi stand-in",
                                        .integers = &kIntegerKernels<VnniIsa>,
                                        .floats = &kFloatKernels<Isa>,
                                        .lookups = &kLookupProducts<Avx512Vbmi<ThisFile>>};
const KernelTable kAvx512Bf16StandIn = {"avx512-bf16 stand-in", &kIntegerKernels<VnniIsa>,
                                        &kFloatKernels<Isa>, Trust::kEmulatedOnly,
                                        &kBf16Products<Avx512Bf16<ThisFile>>};
const KernelTable kAmxStandIn = {"amx stand-in", &kIntegerKernels<VnniIsa>, &kFloatKernels<Isa>,
                                 Trust::kEmulatedOnly, &kTileProducts<AmxStandIn<ThisFile>>};

}  // namespace abyssal::cpu
