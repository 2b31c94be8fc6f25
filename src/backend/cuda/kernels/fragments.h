// Slices of a panel of floats, and of 8 inputs, in a warp's registers. product_tiles.h says what
// each member is for. All pointers are into shared memory.
#pragma once

#include "backend/cuda/kernels/product_tiles.h"
#include "backend/cuda/kernels/widen.h"

namespace abyssal::cuda {

// A block of BF16 inputs is the B operands of two `mma`.
struct Bf16Inputs : PairedRows {
  static constexpr Element kInput = Element::kBf16;
  static constexpr int kStepBlocks = 4;
  static constexpr int kSlices = kStepBlocks;
  static constexpr int kUnrolled = kSlices;

  struct Input {
    uint32_t pairs[4];
  };

  __device__ static Input input(const std::byte* block, int stride) {
    Input loaded;
    ptx::load_matrices(loaded.pairs, block + (lane() % 8 * stride + lane() / 8 * 16));
    return loaded;
  }
};

struct Bf16Fragments : Bf16Inputs {
  static constexpr int kBlockBytes = kPanelRows * kBlockColumns * 2;
  static constexpr int kMostStepBytes = kStepBlocks * kBlockBytes;
  static constexpr Step step(const Weights&, int index) { return even_step(index, kMostStepBytes); }

  struct Panel {
    uint32_t pairs[2][4];
  };

  __device__ static Panel panel(const Weights&, const std::byte* step, int, int block) {
    Panel loaded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 rows =
          as<uint2>(step + (block * kBlockBytes + (4 * i + lane() % 4) * 64 + lane() / 4 * 8));
      loaded.pairs[i / 2][i % 2 * 2] = rows.x;
      loaded.pairs[i / 2][i % 2 * 2 + 1] = rows.y;
    }
    return loaded;
  }

  __device__ static void add(float (&sums)[4], const Panel& a, const Input& b) {
    ptx::mma(sums, a.pairs[0], b.pairs[0], b.pairs[1]);
    ptx::mma(sums, a.pairs[1], b.pairs[2], b.pairs[3]);
  }
};

// Codes widen to BF16 exactly, and their scale goes on the sums. It must cover a whole block.
struct Fp8Fragments : Bf16Inputs {
  static constexpr int kMostStepBytes = kStepBlocks * (kFp8ScaleBytes + kPanelRows * kBlockColumns);
  static constexpr Step step(const Weights& weights, int index) {
    const int groups = kStepBlocks >> weights.layout.scale_group / 64;
    return even_step(index, groups * kFp8ScaleBytes + kPanelRows * kMaxScaleGroup);
  }

  struct Panel {
    Bf16Fragments::Panel codes;
    float2 scales;
  };

  __device__ static Panel panel(const Weights& weights, const std::byte* step, int, int block) {
    const MatrixLayout& layout = weights.layout;
    const int group = block >> layout.scale_group / 64;  // Groups are 32, 64 or 128 wide.
    const int scales = group * (kFp8ScaleBytes + kPanelRows * layout.scale_group);
    const int codes = (group + 1) * kFp8ScaleBytes + kPanelRows * kBlockColumns * block;
    // With two rows taken as one 16-bit value, a lane gets both of them for two columns.
    uint32_t bytes[4];
    ptx::load_matrices_transposed(bytes, step + (codes + kPanelRows * lane()));
    Panel loaded;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      loaded.codes.pairs[i / 2][i % 2 * 2] = widen_odd_bytes(bytes[i] << 8);
      loaded.codes.pairs[i / 2][i % 2 * 2 + 1] = widen_odd_bytes(bytes[i]);
    }
    loaded.scales = as<float2>(step + (scales + lane() / 4 * 8));
    return loaded;
  }

  __device__ static void add(float (&sums)[4], const Panel& a, const Input& b) {
    float dots[4] = {};
    Bf16Fragments::add(dots, a.codes, b);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(dots[i], i < 2 ? a.scales.x : a.scales.y, sums[i]);
  }
};

// Each input comes as two FP16 terms under its block's scale, so neither bits nor range are lost.
struct F16Fragments {
  static constexpr Element kInput = Element::kF16;
  static constexpr int kStepBlocks = 2;
  static constexpr int kSlices = kStepBlocks;
  static constexpr int kUnrolled = kSlices;
  static constexpr int kColumnBytes = 2 * kPanelRows;
  static constexpr int kMostStepBytes = kStepBlocks * kBlockColumns * kColumnBytes;
  static constexpr Step step(const Weights&, int index) { return even_step(index, kMostStepBytes); }
  __device__ static int panel_row(int half) { return lane() / 4 + 8 * half; }

  using Panel = Bf16Fragments::Panel;

  struct Input {
    Bf16Inputs::Input terms[2];
    float scales[2];
  };

  __device__ static Panel panel(const Weights&, const std::byte* step, int, int block) {
    const int column = block * kBlockColumns + lane() / 16 * 8 + lane() % 8;
    const std::byte* own = step + (column * kColumnBytes + lane() / 8 % 2 * 16);
    Panel loaded;
    ptx::load_matrices_transposed(loaded.pairs[0], own);
    ptx::load_matrices_transposed(loaded.pairs[1], own + 16 * kColumnBytes);
    return loaded;
  }

  __device__ static Input input(const std::byte* block, int stride) {
    const std::byte* scales = block + (lane() % 4 * 2 * stride + Inputs::code_bytes(kInput));
    return {
        {Bf16Inputs::input(block, stride), Bf16Inputs::input(block + 2 * kBlockColumns, stride)},
        {as<float>(scales), as<float>(scales + stride)}};
  }

  __device__ static void add(float (&sums)[4], const Panel& a, const Input& b) {
    float dots[4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* pairs = &b.terms[1 - i / 2].pairs[i % 2 * 2];  // The small terms first.
      ptx::mma<true>(dots, a.pairs[i % 2], pairs[0], pairs[1]);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(dots[i], b.scales[i % 2], sums[i]);
  }
};

// In float32 on the ordinary cores, four columns to a slice: for f32, q8t, and FP8 whose scales
// change within a block. The same precision takes three TF32 products, which is more time than
// this on any card whose tensor cores run TF32 at the ordinary cores' rate, as gaming cards' do.
template <WeightFormat kFormat>
struct FloatFragments : PairedRows {
  static constexpr bool kFp8 = kFormat == WeightFormat::kFp8;
  static constexpr Element kInput = Inputs::element_for(kFormat);
  static constexpr int kStepBlocks = 1;
  static constexpr int kSlices = kQuads;
  static constexpr int kUnrolled = kFp8 ? 1 : 2;
  static constexpr int kCodeBytes = kPanelRows * kBlockColumns * traits(kFormat).bits / 8;
  static constexpr int kMostStepBytes = kCodeBytes + (kFp8 ? kBlockColumns * kFp8ScaleBytes : 0);
  static constexpr Step step(const Weights& weights, int index) {
    const int groups = kFp8 ? kBlockColumns / weights.layout.scale_group : 0;
    return even_step(index, kCodeBytes + groups * kFp8ScaleBytes);
  }

  struct Panel {
    float2 columns[4];
  };

  struct Input {
    float4 rows[2];
  };

  __device__ static Panel panel(const Weights& weights, const std::byte* step, int, int slice) {
    const MatrixLayout layout{.format = kFormat, .scale_group = weights.layout.scale_group};
    Panel loaded;
#pragma unroll
    for (int c = 0; c < 4; ++c) {
      const int column = 4 * slice + c;
      if constexpr (kFormat == WeightFormat::kF32) {
        loaded.columns[c] = as<float2>(step + (column * kPanelRows + panel_row(0)) * 4);
      } else {
        const DecodedWeight first = decode_weight(layout, step, panel_row(0), column);
        const DecodedWeight second = decode_weight(layout, step, panel_row(1), column);
        loaded.columns[c] = {first.code * first.scale, second.code * second.scale};
      }
    }
    return loaded;
  }

  __device__ static float4 four_inputs(const std::byte* slice) {
    if (!kFp8) return as<float4>(slice);
    const auto [low, high] = as<uint2>(slice);
    return {from_bf16(low), from_bf16(low >> 16), from_bf16(high), from_bf16(high >> 16)};
  }

  __device__ static Input input(const std::byte* slice, int stride) {
    const std::byte* own = slice + lane() % 4 * 2 * stride;
    return {{four_inputs(own), four_inputs(own + stride)}};
  }

  __device__ static void add(float (&sums)[4], const Panel& a, const Input& b) {
    const auto& [w0, w1, w2, w3] = a.columns;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float4 x = b.rows[i];
      sums[i] = fmaf(w3.x, x.w, fmaf(w2.x, x.z, fmaf(w1.x, x.y, fmaf(w0.x, x.x, sums[i]))));
      sums[2 + i] = fmaf(w3.y, x.w, fmaf(w2.y, x.z, fmaf(w1.y, x.y, fmaf(w0.y, x.x, sums[2 + i]))));
    }
  }
};

}  // namespace abyssal::cuda
