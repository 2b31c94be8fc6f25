// Instantiates the kernels for an instruction set.
#pragma once

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/ceilings.h"
#include "backend/cpu/kernels/elementwise.h"
#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/integer_attention.h"
#include "backend/cpu/kernels/integer_product.h"
#include "backend/cpu/kernels/lanes.h"
#include "backend/cpu/kernels/tile_product.h"

namespace abyssal::cpu {

template <typename Isa>
constexpr IntegerKernels kIntegerKernels = {
    .quantize = quantize<Isa>,
    .multiply_q4 = multiply<Isa, IntegerFormat<Isa, WeightFormat::kQ4>>,
    .multiply_q8 = multiply<Isa, IntegerFormat<Isa, WeightFormat::kQ8>>,
    .multiply_q5 = multiply<Isa, IntegerFormat<Isa, WeightFormat::kQ5>>,
    .multiply_q4_k = multiply<Isa, IntegerFormat<Isa, WeightFormat::kQ4K>>,
    .multiply_q5_k = multiply<Isa, IntegerFormat<Isa, WeightFormat::kQ5K>>,
    .multiply_q6_k = multiply<Isa, IntegerFormat<Isa, WeightFormat::kQ6K>>,
    .pack_tile = pack_tile<Isa>,
    .pack_queries = pack_queries<Isa>,
    .attend_packed = attend_in_integers<Isa, IntegerTile>,
    .attend_records = attend_in_integers<Isa, RecordTile>,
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
    .rows_to_lanes = rows_to_lanes<Isa>,
    .lanes_to_rows = lanes_to_rows<Isa>,
    .add_weighted = add_weighted<Isa>,
    .add_rectified = add_rectified<Isa>,
    .rms_norm = rms_norm<Isa>,
    .silu_multiply = silu_multiply<Isa>,
    .peak_loop = float_peak_loop<Isa>,
    .read_loop = read_loop<Isa>,
};

template <typename Isa>
constexpr SpecialProducts kTileProducts = {
    .least_inputs = kTileRows,
    .multiply_q4 = multiply_on_tiles<Isa, WeightFormat::kQ4>,
    .multiply_q8 = multiply_on_tiles<Isa, WeightFormat::kQ8>,
};

template <typename Isa>
constexpr SpecialProducts kBf16Products = {
    .rounds_to_bf16 = true,
    .multiply_fp8 = multiply<Isa, FloatFormat<Isa, WeightFormat::kFp8>>,
    .multiply_bf16 = multiply<Isa, FloatFormat<Isa, WeightFormat::kBf16>>,
};

}  // namespace abyssal::cpu
