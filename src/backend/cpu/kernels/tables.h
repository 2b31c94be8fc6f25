// Instantiates the kernels for an instruction set.
#pragma once

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/ceilings.h"
#include "backend/cpu/kernels/elementwise.h"
#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/integer_product.h"

namespace abyssal::cpu {

template <typename Isa>
constexpr IntegerKernels kIntegerKernels = {
    .quantize = quantize<Isa>,
    .multiply_q4 = multiply<Isa, IntegerFormat<Isa, WeightFormat::kQ4>>,
    .multiply_q8 = multiply<Isa, IntegerFormat<Isa, WeightFormat::kQ8>>,
    .peak_loop = integer_peak_loop<Isa>,
    .byte_peak_loop = byte_peak_loop<Isa>,
};

template <typename Isa>
constexpr FloatKernels kFloatKernels = {
    .lanes = Isa::kLanes,
    .multiply_fp8 = multiply<Isa, FloatFormat<Isa, WeightFormat::kFp8>>,
    .multiply_bf16 = multiply<Isa, FloatFormat<Isa, WeightFormat::kBf16>>,
    .multiply_f16 = multiply<Isa, FloatFormat<Isa, WeightFormat::kF16>>,
    .multiply_f32 = multiply<Isa, FloatFormat<Isa, WeightFormat::kF32>>,
    .widen_record = widen_record<Isa>,
    .attend = attend<Isa>,
    .add_rectified = add_rectified<Isa>,
    .rms_norm = rms_norm<Isa>,
    .silu_multiply = silu_multiply<Isa>,
    .peak_loop = float_peak_loop<Isa>,
    .read_loop = read_loop<Isa>,
};

}  // namespace abyssal::cpu
