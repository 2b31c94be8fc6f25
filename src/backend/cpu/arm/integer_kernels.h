#pragma once

#include "backend/cpu/arm/integer_product.h"
#include "backend/cpu/kernels/tables.h"

namespace abyssal::cpu {

// NEON multiplies 16-bit integers no faster than floats, so attention has no use for them.
template <typename Isa>
constexpr IntegerKernels kArmIntegerKernels = {
    .quantize = quantize<Isa>,
    .multiply_q4 = multiply<Isa, ArmIntegerFormat<Isa, WeightFormat::kQ4>>,
    .multiply_q8 = multiply<Isa, ArmIntegerFormat<Isa, WeightFormat::kQ8>>,
    .multiply_q5 = multiply<Isa, ArmIntegerFormat<Isa, WeightFormat::kQ5>>,
    .multiply_q4_k = multiply<Isa, ArmIntegerFormat<Isa, WeightFormat::kQ4K>>,
    .multiply_q5_k = multiply<Isa, ArmIntegerFormat<Isa, WeightFormat::kQ5K>>,
    .multiply_q6_k = multiply<Isa, ArmIntegerFormat<Isa, WeightFormat::kQ6K>>,
    .pack_tile = nullptr,
    .pack_queries = nullptr,
    .attend_packed = nullptr,
    .attend_records = nullptr,
    .peak_loop = integer_peak_loop<Isa>,
    .byte_peak_loop = byte_peak_loop<Isa>,
};

}  // namespace abyssal::cpu
