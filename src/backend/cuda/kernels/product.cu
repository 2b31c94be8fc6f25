// A block of four warps takes one tile of rows. Its warps take different panels, or, where a matrix
// has too few to fill the device, different steps of 128 columns of the same ones.
#include "backend/cuda/kernels/fragments.h"

namespace abyssal::cuda {
namespace {

constexpr int kWarps = 4;
constexpr int kStepBlocks = 4;
constexpr int kFewRows = 8;
constexpr int kSomeRows = 32;
constexpr int kManyRows = 64;

struct ProductParams {
  Product product;
  int tiles;
  int tile_rows;
  int step_warps = 1;  // Those that share panels.

  __device__ RowTile tile() const {
    const int index = static_cast<int>(blockIdx.x) % tiles;
    if (product.grouping.tiles != nullptr) return product.grouping.tiles[index];
    return {0, index * tile_rows, min(tile_rows, product.inputs.rows - index * tile_rows)};
  }
  __device__ int panel_run() const { return static_cast<int>(blockIdx.x) / tiles; }
  __device__ static int head() { return static_cast<int>(blockIdx.y); }

  __device__ const std::byte* panel(const RowTile& rows, int index) const {
    const Weights& weights = product.weights;
    const std::byte* matrix = weights.data;
    if (product.directory != nullptr) {
      matrix = product.directory[rows.expert * Product::kMlpMatrices + head()];
    } else if (product.twin == nullptr) {
      index += head() * weights.layout.panels_per_head();
    } else if (head() == 1) {
      matrix = product.twin;
    }
    return matrix + index * weights.panel_bytes;
  }

  __device__ int out_row(const RowTile& rows, int i) const {
    const int32_t* order = product.grouping.order;
    return order != nullptr ? order[rows.first + i] : rows.first + i;
  }

  __device__ const std::byte* input(const RowTile& rows, int i) const {
    const Inputs& inputs = product.inputs;
    return inputs.data + out_row(rows, i) / product.choices_per_input * inputs.row_stride +
           head() * inputs.head_stride;
  }

  __device__ void store(int row, int column, float sum) const {
    if (column >= product.weights.layout.rows) return;
    const Operand& out = product.out;
    if (out.element == Element::kF32) {
      static_cast<float*>(out.data)[out.index(row, head(), column)] = sum;
    } else {
      static_cast<uint16_t*>(out.data)[out.index(row, head(), column)] =
          out.element == Element::kF16 ? ptx::pack<true>(sum, 0) : ptx::pack(sum, 0);
    }
  }
};

// Shared memory holds each row's input address, and then the stages. A stage has every warp's
// panels for one step, and the inputs of as many steps as are under way.
template <WeightFormat kFormat, int kRows_>
struct Tiling {
  using Operands = Fragments<kFormat>;
  static constexpr int kRows = kRows_;
  static constexpr int kPanels = kRows == kManyRows ? 2 : 1;  // For each warp.
  static constexpr int kStages = kRows == kFewRows ? 3 : 2;
  static constexpr int kInputBlockBytes = Inputs::block_bytes(Inputs::element_for(kFormat));
  static constexpr int kInputStepBytes = kStepBlocks * kInputBlockBytes;
  static constexpr int kInputStride = kInputStepBytes + 16;  // Spreads the banks.
  static constexpr int kAddressBytes = kRows * 8;
  static constexpr int kWeightBytes = kWarps * kPanels * Operands::kMostStepBytes;

  static constexpr int stage_bytes(int step_warps) {
    return kWeightBytes + step_warps * kRows * kInputStride;
  }
  static constexpr int shared_bytes(int step_warps) {
    return kAddressBytes + kStages * stage_bytes(step_warps);
  }
};

// Leaves the sums of all warps that share panels in the first of them.
template <int kRuns>
__device__ void add_across_steps(float (&sums)[kRuns][4], int step_warps, float* exchange) {
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 4 * kRuns; ++i) exchange[i * threads() + thread()] = sums[i / 4][i % 4];
  __syncthreads();
  for (int other = 1; other < step_warps && warp() % step_warps == 0; ++other) {
#pragma unroll
    for (int i = 0; i < 4 * kRuns; ++i)
      sums[i / 4][i % 4] += exchange[i * threads() + thread() + other * kLanes];
  }
}

template <typename T>
__global__ void __launch_bounds__(kWarps* kLanes)
    multiply_tiles(const __grid_constant__ ProductParams params) {
  using Operands = typename T::Operands;
  const RowTile rows = params.tile();
  if (rows.count == 0) return;
  const Weights& weights = params.product.weights;
  const int blocks = weights.layout.padded_columns() / kBlockColumns;
  const int panel_warps = kWarps / params.step_warps;
  const int first_step = warp() % params.step_warps;
  const int first_panel =
      (params.panel_run() * panel_warps + warp() / params.step_warps) * T::kPanels;
  const int panels = weights.layout.panels_per_head() - first_panel;  // That exist, from there on.
  const std::byte* own_panels = params.panel(rows, panels > 0 ? first_panel : 0);

  auto* addresses = &as<const std::byte*>(ptx::shared_memory());
  if (thread() < rows.count) addresses[thread()] = params.input(rows, thread());
  __syncthreads();
  const auto stage = [&](int round) {
    return ptx::shared_memory() +
           (T::kAddressBytes + round % T::kStages * T::stage_bytes(params.step_warps));
  };
  const int weights_at = warp() * T::kPanels * Operands::kMostStepBytes;
  const int inputs_at = T::kWeightBytes + first_step * T::kRows * T::kInputStride;

  const int step_bytes = Operands::step_bytes(weights.layout);
  const auto fetch = [&](int round) {
    const int step = round * params.step_warps + first_step;
    const int bytes = min(step_bytes, static_cast<int>(weights.panel_bytes) - step * step_bytes);
#pragma unroll
    for (int panel = 0; panel < T::kPanels; ++panel) {
      for (int at = 16 * lane(); panel < panels && at < bytes; at += 16 * kLanes) {
        ptx::copy_async(stage(round) + (weights_at + panel * Operands::kMostStepBytes + at),
                        own_panels + panel * weights.panel_bytes + (step * step_bytes + at));
      }
    }
    const int input_bytes = (blocks - step * kStepBlocks) * T::kInputBlockBytes;
    constexpr int kChunks = T::kInputStepBytes / 16;
    for (int i = warp() / params.step_warps * kLanes + lane(); i < rows.count * kChunks;
         i += panel_warps * kLanes) {
      const int at = i % kChunks * 16;
      if (at >= input_bytes) continue;
      ptx::copy_async(stage(round) + (inputs_at + i / kChunks * T::kInputStride + at),
                      addresses[i / kChunks] + (step * T::kInputStepBytes + at));
    }
    ptx::commit_copies();
  };

  // Rows and panels that don't exist are multiplied like the rest, and never stored.
  float sums[T::kPanels][T::kRows / 8][4] = {};
  for (int round = 0; round < T::kStages - 1; ++round) fetch(round);
  for (int round = 0; round * params.step_warps * kStepBlocks < blocks; ++round) {
    ptx::wait_for_copies<T::kStages - 2>();
    __syncthreads();
    fetch(round + T::kStages - 1);
    const int left =
        panels > 0 ? blocks - (round * params.step_warps + first_step) * kStepBlocks : 0;
#pragma unroll
    for (int block = 0; block < kStepBlocks; ++block) {
      if (block >= left) break;
      typename Operands::Panel own[T::kPanels];
#pragma unroll
      for (int panel = 0; panel < T::kPanels; ++panel) {
        own[panel] = Operands::panel(stage(round) + (weights_at + panel * Operands::kMostStepBytes),
                                     block, weights.layout);
      }
#pragma unroll
      for (int run = 0; run < T::kRows / 8; ++run) {
        const auto input = Operands::input(
            stage(round) + (inputs_at + 8 * run * T::kInputStride + block * T::kInputBlockBytes),
            T::kInputStride);
#pragma unroll
        for (int panel = 0; panel < T::kPanels; ++panel)
          Operands::add(sums[panel][run], own[panel], input);
      }
    }
  }

  if (T::kPanels == 1 && params.step_warps > 1)
    add_across_steps(sums[0], params.step_warps, &as<float>(stage(0)));
#pragma unroll
  for (int i = 0; i < T::kRows / 4; ++i) {
    const int in_tile = i / 2 * 8 + 2 * (lane() % 4) + i % 2;
    if (first_step != 0 || in_tile >= rows.count) continue;
    const int row = params.out_row(rows, in_tile);
#pragma unroll
    for (int j = 0; j < 2 * T::kPanels; ++j) {
      params.store(row, (first_panel + j / 2) * kPanelRows + lane() / 4 * 2 + j % 2,
                   sums[j / 2][i / 2][j % 2 * 2 + i % 2]);
    }
  }
}

// In float32 on the ordinary cores, a panel to a block: for f32, f16, and FP8 with tiny blocks.
__global__ void multiply_plainly(const __grid_constant__ ProductParams params) {
  const RowTile rows = params.tile();
  if (rows.count == 0) return;
  const Weights& weights = params.product.weights;
  const std::byte* panel = params.panel(rows, params.panel_run());
  const int r = thread() % kPanelRows;
  float* exchange = &as<float>(ptx::shared_memory());
  for (int first = 0; first < rows.count; first += kFewRows) {
    const std::byte* inputs[kFewRows];
#pragma unroll
    for (int i = 0; i < kFewRows; ++i)
      inputs[i] = params.input(rows, min(first + i, rows.count - 1));
    float sums[kFewRows] = {};
    for (int c = thread() / kPanelRows; c < weights.layout.columns; c += threads() / kPanelRows) {
      const float weight = weights.value(panel, r, c);
#pragma unroll
      for (int i = 0; i < kFewRows; ++i)
        sums[i] = fmaf(weight, read(inputs[i], params.product.inputs.element, c), sums[i]);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kFewRows; ++i) exchange[i * threads() + thread()] = sums[i];
    __syncthreads();
    for (int i = thread() / kPanelRows; i < min(kFewRows, rows.count - first);
         i += threads() / kPanelRows) {
      float sum = 0;
      for (int other = r; other < threads(); other += kPanelRows)
        sum += exchange[i * threads() + other];
      params.store(params.out_row(rows, first + i), params.panel_run() * kPanelRows + r, sum);
    }
  }
}

template <typename T>
void launch(const Stream& stream, ProductParams params, int heads) {
  const MatrixLayout& layout = params.product.weights.layout;
  const Card& device = stream.device();
  const auto blocks = [&] {
    return params.tiles *
           ceil_div(layout.panels_per_head(), kWarps / params.step_warps * T::kPanels);
  };
  while (T::kPanels == 1 && params.step_warps < kWarps &&
         blocks() * heads < 4 * device.processors &&
         params.step_warps * kStepBlocks * kBlockColumns < layout.columns &&
         T::shared_bytes(2 * params.step_warps) <= device.shared_per_block) {
    params.step_warps *= 2;
  }
  stream.launch(multiply_tiles<T>,
                {dim3(blocks(), heads), kWarps * kLanes, T::shared_bytes(params.step_warps)},
                params);
}

template <WeightFormat kFormat>
void launch(const Stream& stream, const ProductParams& params, int heads) {
  if (params.tile_rows == kFewRows) return launch<Tiling<kFormat, kFewRows>>(stream, params, heads);
  if (params.tile_rows == kSomeRows)
    return launch<Tiling<kFormat, kSomeRows>>(stream, params, heads);
  launch<Tiling<kFormat, kManyRows>>(stream, params, heads);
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

void multiply(const Stream& stream, const Product& product, int heads) {
  using enum WeightFormat;
  const ProductParams params = tiled(stream.device(), product, heads);
  const MatrixLayout& layout = product.weights.layout;
  if (layout.format == kQ4) return launch<kQ4>(stream, params, heads);
  if (layout.format == kQ8) return launch<kQ8>(stream, params, heads);
  if (layout.format == kBf16) return launch<kBf16>(stream, params, heads);
  if (layout.format == kFp8 && layout.scale_group >= kBlockColumns)
    return launch<kFp8>(stream, params, heads);
  const int threads = threads_for(layout.columns / 2);
  stream.launch(
      multiply_plainly,
      {dim3(params.tiles * layout.panels_per_head(), heads), threads, threads * kFewRows * 4},
      params);
}

}  // namespace abyssal::cuda
