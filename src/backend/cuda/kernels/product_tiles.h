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

#include "backend/cuda/kernels/product_ends.h"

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
__device__ void multiply_tile(const ProductParams& params, const RowTile& rows) {
  using Operands = typename T::Operands;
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
  const auto stage_of = [&](int round) {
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
        ptx::copy_async(stage_of(round) + (weights_at + panel * Operands::kMostStepBytes + at),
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
      ptx::copy_async(stage_of(round) + (inputs_at + i / kChunks * T::kInputStride + at),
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
            weights, stage_of(round) + (weights_at + panel * Operands::kMostStepBytes), step,
            slice);
      }
      const int slice_at = inputs_at + slice * (T::kInputStepBytes / Operands::kSlices);
#pragma unroll
      for (int run = 0; run < T::kRows / 8; ++run) {
        const auto input = Operands::input(stage_of(round) + (slice_at + 8 * run * T::kInputStride),
                                           T::kInputStride);
#pragma unroll
        for (int panel = 0; panel < T::kPanels; ++panel)
          Operands::add(sums[panel][run], own[panel], input);
      }
    }
  }

  if (T::kPanels == 1 && params.step_warps > 1)
    add_across_steps(sums[0], params.step_warps, &as<float>(stage_of(0)));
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

template <typename T>
__global__ void __launch_bounds__(kWarps* kLanes, T::kResident)
    multiply_tiles(const __grid_constant__ ProductParams params) {
  const Product& product = params.product;
  const RowTile rows = params.tile();
  if (T::kRows == kFewRows && product.unstaged.width > 0) stage_own_inputs(product);
  if (rows.count > 0) multiply_tile<T>(params, rows);
  if constexpr (T::kPanels == 1) {
    const int columns = kWarps / params.step_warps * kPanelRows;
    if (gridDim.z > 1) return add_splits(params, rows, columns);
    if constexpr (T::kRows == kFewRows) {
      if (product.mixture.out.width > 0) return mix(params, columns);
      if (product.activation.inputs.width > 0 && rows.count > 0) activate(params, rows, columns);
    }
  }
}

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
