// Chooses a product's tiles, and runs those whose weights are floats.
#include <utility>

#include "backend/cuda/kernels/fragments.h"
#include "backend/cuda/kernels/routing.h"

namespace abyssal::cuda {
namespace {

// Of one head, for its blocks to stage their own inputs.
constexpr int kMostStagingPanels = 32;
constexpr int kMostStagedInputs = 1024;

template <typename Operands>
void launch_any_tiles(const Stream& stream, const ProductParams& params, int heads) {
  if (params.tile_rows > kFewRows) return launch_large_tiles<Operands>(stream, params, heads);
  launch_tiles<Tiling<Operands, kFewRows>>(stream, params, heads);
}

ProductParams tiled(const Card& device, const Product& product, int heads) {
  const Grouping& grouping = product.grouping;
  if (grouping.tiles != nullptr) return {product, grouping.tile_count, grouping.tile_rows};
  const int rows = product.inputs.rows;
  const int64_t large_blocks = int64_t{heads} * ceil_div(rows, kManyRows) *
                               ceil_div(product.weights.layout.panels_per_head(), 2 * kWarps);
  const int tile_rows =
      tile_rows_for(2 * large_blocks < device.processors ? std::min(rows, kSomeRows) : rows);
  return {product, ceil_div(rows, tile_rows), tile_rows};
}

void launch_any_format(const Stream& stream, const ProductParams& params, int heads) {
  using enum WeightFormat;
  const MatrixLayout& layout = params.product.weights.layout;
  const auto launch = is_integer(layout.format)            ? multiply_integers
                      : layout.format == kBf16             ? launch_any_tiles<Bf16Fragments>
                      : layout.format == kF16              ? launch_any_tiles<F16Fragments>
                      : layout.format == kF32              ? launch_any_tiles<FloatFragments<kF32>>
                      : layout.format == kQ8T              ? launch_any_tiles<FloatFragments<kQ8T>>
                      : layout.scale_group < kBlockColumns ? launch_any_tiles<FloatFragments<kFp8>>
                                                           : launch_any_tiles<Fp8Fragments>;
  launch(stream, params, heads);
}

}  // namespace

int tile_rows_for(int rows) {
  return rows <= kFewRows ? kFewRows : rows <= kSomeRows ? kSomeRows : kManyRows;
}

// No more blocks than processors, each with the results of four panels.
int64_t split_floats(const Card& device) {
  return int64_t{device.processors} * kSomeRows * kWarps * kPanelRows;
}

void multiply(const Stream& stream, const Product& product, int heads) {
  ProductParams params = tiled(stream.device(), product, heads);
  if (params.tiles == 0) return;
  Product& fused = params.product;
  const int panels = product.weights.layout.panels_per_head();
  const bool is_small = params.tile_rows == kFewRows && panels * params.tiles <= Product::kArrivals;
  const bool is_narrow = heads > 1 && panels <= kMostStagingPanels &&
                         product.inputs.rows * product.inputs.width <= kMostStagedInputs;
  if (product.unstaged.width > 0 && !(is_small && is_narrow))
    stage_inputs(stream, product.inputs, std::exchange(fused.unstaged, {}));
  if (!is_small || heads != 2) fused.activation = {};
  if (!is_small || product.mixture.out.rows > kFewRows) fused.mixture = {};

  launch_any_format(stream, params, heads);

  const auto& [inputs, gate, up, limit] = product.activation;
  if (inputs.width > fused.activation.inputs.width) stage_inputs(stream, inputs, gate, up, limit);
  if (product.mixture.out.width > fused.mixture.out.width) add_choices(stream, product.mixture);
}

}  // namespace abyssal::cuda
