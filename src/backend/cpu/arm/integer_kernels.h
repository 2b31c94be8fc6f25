#pragma once

#include "backend/cpu/arm/integer_product.h"
#include "backend/cpu/kernels/tables.h"

namespace abyssal::cpu {

// NEON multiplies 16-bit integers no faster than floats, so attention has no use for them.
template <typename Isa>
constexpr IntegerKernels kArmIntegerKernels = {
    .quantize = quantize<Isa>,
    .products = products_for<Isa, ArmIntegerFormat, Coding::kLinear, Coding::kGrid>(),
    .score_index_keys = nullptr,
    .round_key = nullptr,
    .round_records = nullptr,
    .round_queries = nullptr,
    .attend = nullptr,
    .score = nullptr,
    .peak_loop = integer_peak_loop<Isa>,
    .byte_peak_loop = byte_peak_loop<Isa>,
    .pair_peak_loop = nullptr,
};

}  // namespace abyssal::cpu
