// Instantiates the kernels for an instruction set.
#pragma once

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/ceilings.h"
#include "backend/cpu/kernels/elementwise.h"
#include "backend/cpu/kernels/float_product.h"
#include "backend/cpu/kernels/index_scores.h"
#include "backend/cpu/kernels/integer_attention.h"
#include "backend/cpu/kernels/integer_product.h"
#include "backend/cpu/kernels/lanes.h"
#include "backend/cpu/kernels/streams.h"
#include "backend/cpu/kernels/tile_product.h"

namespace abyssal::cpu {

// For the formats whose coding is from kFirst to kLast.
template <typename Isa, template <typename, WeightFormat> typename Format, Coding kFirst,
          Coding kLast, int kIndex = 0>
consteval ProductTable products_for() {
  if constexpr (kIndex == kFormatCount) {
    return {};
  } else {
    ProductTable table = products_for<Isa, Format, kFirst, kLast, kIndex + 1>();
    if constexpr (kFirst <= kFormats[kIndex].coding && kFormats[kIndex].coding <= kLast)
      table.by_format[kIndex] = multiply<Isa, Format<Isa, kFormats[kIndex].format>>;
    return table;
  }
}

// Only attention in integers needs them.
template <typename Isa>
consteval ProductTable widenings() {
  using enum WeightFormat;
  if constexpr (requires { typename Isa::Halves; }) {
    return products_of({{kQ8T, widen_weights<Isa, kQ8T>},
                        {kFp8, widen_weights<Isa, kFp8>},
                        {kBf16, widen_weights<Isa, kBf16>},
                        {kF16, widen_weights<Isa, kF16>},
                        {kF32, widen_weights<Isa, kF32>}});
  }
  return {};
}

template <typename Isa>
constexpr IntegerKernels kIntegerKernels = {
    .quantize = quantize<Isa>,
    .products = products_for<Isa, IntegerFormat, Coding::kLinear, Coding::kGrid>(),
    .score_index_keys = index_scorer<Isa>(),
    .round_key = round_key<Isa>,
    .round_records = round_records<Isa>,
    .round_queries = round_queries<Isa>,
    .attend = attend_in_integers<Isa>,
    .score = score_in_integers<Isa>,
    .peak_loop = integer_peak_loop<Isa>,
    .byte_peak_loop = byte_peak_loop<Isa>,
    .pair_peak_loop = pair_peak_loop<Isa>,
};

template <typename Isa>
constexpr FloatKernels kFloatKernels = {
    .lanes = Isa::kLanes,
    .products = products_for<Isa, FloatFormat, Coding::kFloat, Coding::kFloat>(),
    .widen_weights = widenings<Isa>(),
    .widen_record = widen_record<Isa>,
    .attend = attend<Isa>,
    .rows_to_lanes = rows_to_lanes<Isa>,
    .lanes_to_rows = lanes_to_rows<Isa>,
    .add_weighted = add_weighted<Isa>,
    .add_scaled = add_scaled<Isa>,
    .add_rectified = add_rectified<Isa>,
    .rms_norm = rms_norm<Isa>,
    .silu_multiply = silu_multiply<Isa>,
    .pool_inputs = pool_inputs<Isa>,
    .dot_rows = dot_rows<Isa>,
    .sum_rows = sum_rows<Isa>,
    .peak_loop = float_peak_loop<Isa>,
    .read_loop = read_loop<Isa>,
};

template <typename Isa>
constexpr ProductTable kLookupProducts =
    products_for<Isa, IntegerFormat, Coding::kTable, Coding::kGrid>();

template <typename Isa>
constexpr SpecialProducts kTileProducts = {
    .least_inputs = kTileRows,
    .products = products_of({{WeightFormat::kQ4, multiply_on_tiles<Isa, WeightFormat::kQ4>},
                             {WeightFormat::kQ8, multiply_on_tiles<Isa, WeightFormat::kQ8>}}),
    .peak_loop = scaling_peak_loop<Isa>,
};

template <typename Isa>
constexpr SpecialProducts kBf16Products = {
    .rounds_to_bf16 = true,
    .products =
        products_of({{WeightFormat::kFp8, multiply<Isa, FloatFormat<Isa, WeightFormat::kFp8>>},
                     {WeightFormat::kBf16, multiply<Isa, FloatFormat<Isa, WeightFormat::kBf16>>}}),
    .peak_loop = bf16_peak_loop<Isa>,
};

}  // namespace abyssal::cpu
