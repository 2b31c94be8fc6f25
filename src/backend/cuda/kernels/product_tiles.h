// The kernel of all products. A block of four warps takes one tile of rows. Its warps take
// different panels, or, where a matrix has too few to fill the device, different steps of the same
// ones. Weights and inputs reach shared memory as they are, by wide copies that run steps ahead.
//
// A format comes in as `Operands`, which works through a step of kStepBlocks blocks of 32 columns
// in kSlices slices. With few rows, kUnrolled of those overlap:
//
//   step(weights, index)                     where a panel's step lies, in up to kMostStepBytes
//   panel(weights, its copy, index, slice)   a slice of it in the warp's registers
//   input(slice, stride)                     the same of 8 rows of kInput that lie `stride` apart
//   add(sums, panel, input)                  their product. Lane 4g + t has the sums of the rows
//                                            panel_row(0 and 1) with the inputs 2t and 2t + 1
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

// Bytes of a panel. The first `header_bytes` come from `header` instead of from `start`.
struct Step {
  int start = 0;
  int bytes = 0;
  int header = 0;
  int header_bytes = 0;
};

constexpr Step even_step(int index, int bytes) { return {index * bytes, bytes}; }

// A panel keeps neighbouring rows together, so its 2g and 2g + 1 play the A operand's g and g + 8.
struct PairedRows {
  __device__ static int panel_row(int half) { return lane() / 4 * 2 + half; }
};

constexpr int kWarps = 4;
constexpr int kFewRows = 8;
constexpr int kSomeRows = 32;
constexpr int kManyRows = 64;

struct ProductParams {
  Product product;
  int tiles;
  int tile_rows;
  int step_warps = 1;  // Those that share panels.
  int rounds = 0;      // The steps that each warp takes. The grid's z counts such runs, or splits.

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

  __device__ float* partial(int row, int split) const {
    return product.partials + (split * product.inputs.rows + row) * product.weights.layout.rows;
  }

  __device__ void store(int row, int column, float sum) const {
    if (column >= product.weights.layout.rows) return;
    const Operand& out = product.out;
    if (gridDim.z > 1) {
      partial(row, static_cast<int>(blockIdx.z))[column] = sum;
    } else if (out.element == Element::kF32) {
      static_cast<float*>(out.data)[out.index(row, head(), column)] = sum;
    } else {
      static_cast<uint16_t*>(out.data)[out.index(row, head(), column)] =
          out.element == Element::kF16 ? ptx::pack<true>(sum, 0) : ptx::pack(sum, 0);
    }
  }
};

// Shared memory holds each row's input address, and then the stages. A stage has every warp's
// panels for one step, and the inputs of as many steps as are under way.
template <typename Operands_, int kRows_>
struct Tiling {
  using Operands = Operands_;
  static constexpr int kStepBlocks = Operands::kStepBlocks;
  static constexpr int kRows = kRows_;
  static constexpr int kPanels = kRows == kManyRows ? 2 : 1;  // For each warp.
  static constexpr int kStages = kRows == kFewRows ? 3 : 2;
  // Blocks on a processor. Left to aim at more by itself, the assembler spills.
  static constexpr int kResident = kRows == kFewRows ? 5 : kRows == kSomeRows ? 4 : 2;
  static constexpr int kInputBlockBytes = Inputs::block_bytes(Operands::kInput);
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
__global__ void __launch_bounds__(kWarps* kLanes, T::kResident)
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

  const auto step_of = [&](int round) {
    return (static_cast<int>(blockIdx.z) * params.rounds + round) * params.step_warps + first_step;
  };
  const auto fetch = [&](int round) {
    if (round >= params.rounds) return ptx::commit_copies();
    const int step = step_of(round);
    const Step from = Operands::step(weights, step);
    const int bytes = min(from.bytes, static_cast<int>(weights.panel_bytes) - from.start);
#pragma unroll
    for (int panel = 0; panel < T::kPanels; ++panel) {
#pragma unroll 1
      for (int at = 16 * lane(); panel < panels && at < bytes; at += 16 * kLanes) {
        const int source = (at < from.header_bytes ? from.header : from.start) + at;
        ptx::copy_async(stage(round) + (weights_at + panel * Operands::kMostStepBytes + at),
                        own_panels + panel * weights.panel_bytes + source);
      }
    }
    const int input_bytes = (blocks - step * T::kStepBlocks) * T::kInputBlockBytes;
    constexpr int kChunks = T::kInputStepBytes / 16;
#pragma unroll 1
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
#pragma unroll 1
  for (int round = 1 - T::kStages; round < params.rounds; ++round) {
    if (round >= 0) {
      ptx::wait_for_copies<T::kStages - 2>();
      __syncthreads();
    }
    fetch(round + T::kStages - 1);
    if (round < 0 || panels <= 0) continue;
    const int step = step_of(round);
    const int slices =
        min(blocks - step * T::kStepBlocks, T::kStepBlocks) * (Operands::kSlices / T::kStepBlocks);
#pragma unroll(T::kRows == kFewRows ? Operands::kUnrolled : 1)
    for (int slice = 0; slice < Operands::kSlices; ++slice) {
      if (slice >= slices) break;
      typename Operands::Panel own[T::kPanels];
#pragma unroll
      for (int panel = 0; panel < T::kPanels; ++panel) {
        own[panel] = Operands::panel(
            weights, stage(round) + (weights_at + panel * Operands::kMostStepBytes), step, slice);
      }
      const int slice_at = inputs_at + slice * (T::kInputStepBytes / Operands::kSlices);
#pragma unroll
      for (int run = 0; run < T::kRows / 8; ++run) {
        const auto input =
            Operands::input(stage(round) + (slice_at + 8 * run * T::kInputStride), T::kInputStride);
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
      params.store(row, (first_panel + j / 2) * kPanelRows + Operands::panel_row(j % 2),
                   sums[j / 2][i / 2][j % 2 * 2 + i % 2]);
    }
  }
}

// out = the sum of the splits' partial results.
void add_splits(const Stream& stream, const ProductParams& params, int splits);

template <typename T>
void launch_tiles(const Stream& stream, ProductParams params, int heads) {
  constexpr int kLeastSplitColumns = 1024;
  const MatrixLayout& layout = params.product.weights.layout;
  const Card& device = stream.device();
  const auto blocks = [&] {
    return params.tiles *
           ceil_div(layout.panels_per_head(), kWarps / params.step_warps * T::kPanels);
  };
  const auto round_columns = [&] { return params.step_warps * T::kStepBlocks * kBlockColumns; };
  while (T::kPanels == 1 && params.step_warps < kWarps &&
         blocks() * heads < 4 * device.processors && round_columns() < layout.columns &&
         T::shared_bytes(2 * params.step_warps) <= device.shared_per_block) {
    params.step_warps *= 2;
  }
  // A router has 16 or 24 panels, and would leave most processors idle even so.
  const bool may_split = T::kPanels == 1 && params.product.partials != nullptr && heads == 1;
  const int splits = std::max(
      may_split ? std::min(device.processors / blocks(), layout.columns / kLeastSplitColumns) : 1,
      1);
  params.rounds = ceil_div(layout.columns, splits * round_columns());
  stream.launch(
      multiply_tiles<T>,
      {dim3(blocks(), heads, splits), kWarps * kLanes, T::shared_bytes(params.step_warps)}, params);
  if (splits > 1) add_splits(stream, params, splits);
}

// For tiles of more than kFewRows.
template <typename Operands>
void launch_large_tiles(const Stream& stream, const ProductParams& params, int heads) {
  if (params.tile_rows == kSomeRows)
    return launch_tiles<Tiling<Operands, kSomeRows>>(stream, params, heads);
  launch_tiles<Tiling<Operands, kManyRows>>(stream, params, heads);
}

void multiply_integers(const Stream& stream, const ProductParams& params, int heads);

}  // namespace abyssal::cuda
