// Chooses a product's tiles, and runs those whose weights are floats.
#include "backend/cuda/kernels/fragments.h"

namespace abyssal::cuda {
namespace {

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

}  // namespace

int tile_rows_for(int rows) {
  return rows <= kFewRows ? kFewRows : rows <= kSomeRows ? kSomeRows : kManyRows;
}

// No more blocks than processors, each with the results of four panels.
int64_t split_floats(const Card& device) {
  return int64_t{device.processors} * kSomeRows * kWarps * kPanelRows;
}

void add_splits(const Stream& stream, const ProductParams& params, int splits) {
  const Product& product = params.product;
  for_each_element(stream, product.inputs.rows, 1, product.weights.layout.rows,
                   [=] __device__(int row, int, int column) {
                     float sum = 0;
                     for (int split = 0; split < splits; ++split)
                       sum += params.partial(row, split)[column];
                     params.product.out.set(row, 0, column, sum);
                   });
}

void multiply(const Stream& stream, const Product& product, int heads) {
  using enum WeightFormat;
  const ProductParams params = tiled(stream.device(), product, heads);
  if (params.tiles == 0) return;
  const MatrixLayout& layout = product.weights.layout;
  const auto launch = is_integer(layout.format)            ? multiply_integers
                      : layout.format == kBf16             ? launch_any_tiles<Bf16Fragments>
                      : layout.format == kF16              ? launch_any_tiles<F16Fragments>
                      : layout.format == kF32              ? launch_any_tiles<FloatFragments<kF32>>
                      : layout.format == kQ8T              ? launch_any_tiles<FloatFragments<kQ8T>>
                      : layout.scale_group < kBlockColumns ? launch_any_tiles<FloatFragments<kFp8>>
                                                           : launch_any_tiles<Fp8Fragments>;
  launch(stream, params, heads);
}

}  // namespace abyssal::cuda
