// One block of 32 columns, of a panel or of 8 inputs, as the operands of the tensor cores.
//
// A panel is the A operand. It keeps neighbouring rows together, so its rows 2g and 2g + 1 play
// the operand's rows g and g + 8. All pointers are into shared memory.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/widen.h"

namespace abyssal::cuda {

// A step is four blocks of a panel. panel() loads one of them, input() loads a block of 8 rows of
// inputs that lie `stride` apart, and add() adds their product to [16 panel rows, 8 input rows].
template <WeightFormat kFormat>
struct Fragments;

// The scales are per block on both sides, so each block's exact sums are scaled into floats.
template <bool kQ4>
struct IntegerFragments {
  static constexpr int kBlockBytes = kQ4 ? kQ4BlockBytes : kQ8BlockBytes;
  static constexpr int kMostStepBytes = 4 * kBlockBytes;
  static constexpr int step_bytes(const MatrixLayout&) { return kMostStepBytes; }

  struct Panel {
    uint32_t codes[4];
    float scales[2];
  };

  struct Input {
    uint32_t codes[2];
    float scales[2];
  };

  __device__ static Panel panel(const std::byte* step, int block, const MatrixLayout&) {
    const std::byte* own = step + block * kBlockBytes;
    const uint32_t scales = as<uint32_t>(own + lane() / 4 * 4);
    const float first = ptx::from_half(scales);
    const float second = ptx::from_half(scales >> 16);
    own += kBlockScaleBytes + lane() % 4 * 64 + lane() / 4 * 8;
    const uint2 low = as<uint2>(own);
    if constexpr (kQ4) {  // In the top half of a byte, a nibble is its code times 16.
      const auto top = [](uint32_t bytes) { return (bytes & 0xF0F0F0F0U) ^ 0x80808080U; };
      return {{top(low.x << 4), top(low.y << 4), top(low.x), top(low.y)},
              {first / 16, second / 16}};
    } else {
      const uint2 high = as<uint2>(own + 256);
      const auto signs = [](uint32_t bytes) { return bytes ^ 0x80808080U; };
      return {{signs(low.x), signs(low.y), signs(high.x), signs(high.y)}, {first, second}};
    }
  }

  __device__ static Input input(const std::byte* block, int stride) {
    // A word of q4 has 8 columns in a row, and the inputs follow that order.
    const std::byte* codes = block + (lane() / 4 * stride + lane() % 4 * (kQ4 ? 8 : 4));
    const std::byte* scales = block + (lane() % 4 * 2 * stride + kBlockColumns);
    return {{as<uint32_t>(codes), as<uint32_t>(codes + (kQ4 ? 4 : 16))},
            {as<float>(scales), as<float>(scales + stride)}};
  }

  __device__ static void add(float (&sums)[4], const Panel& a, const Input& b) {
    // Starting from the bits of 1.5 * 2^23 leaves a float, and saves the slow conversion.
    constexpr int32_t kBias = 0x4B400000;
    int32_t dots[4] = {kBias, kBias, kBias, kBias};
    ptx::mma(dots, a.codes, b.codes[0], b.codes[1]);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      sums[i] = fmaf(float_of(dots[i]) - 0x1.8p23F, a.scales[i / 2] * b.scales[i % 2], sums[i]);
  }
};

template <>
struct Fragments<WeightFormat::kQ4> : IntegerFragments<true> {};
template <>
struct Fragments<WeightFormat::kQ8> : IntegerFragments<false> {};

struct Bf16Inputs {
  struct Input {
    uint32_t pairs[4];
  };

  __device__ static Input input(const std::byte* block, int stride) {
    Input loaded;
    ptx::load_matrices(loaded.pairs, block + (lane() % 8 * stride + lane() / 8 * 16));
    return loaded;
  }
};

template <>
struct Fragments<WeightFormat::kBf16> : Bf16Inputs {
  static constexpr int kBlockBytes = kPanelRows * kBlockColumns * 2;
  static constexpr int kMostStepBytes = 4 * kBlockBytes;
  static constexpr int step_bytes(const MatrixLayout&) { return kMostStepBytes; }

  struct Panel {
    uint32_t pairs[2][4];
  };

  __device__ static Panel panel(const std::byte* step, int block, const MatrixLayout&) {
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
template <>
struct Fragments<WeightFormat::kFp8> : Bf16Inputs {
  static constexpr int kMostStepBytes = 4 * (kFp8ScaleBytes + kPanelRows * kBlockColumns);
  static constexpr int step_bytes(const MatrixLayout& layout) {
    return kMaxScaleGroup / layout.scale_group * kFp8ScaleBytes + kPanelRows * kMaxScaleGroup;
  }

  struct Panel {
    Fragments<WeightFormat::kBf16>::Panel codes;
    float2 scales;
  };

  __device__ static Panel panel(const std::byte* step, int block, const MatrixLayout& layout) {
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
    Fragments<WeightFormat::kBf16>::add(dots, a.codes, b);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = fmaf(dots[i], i < 2 ? a.scales.x : a.scales.y, sums[i]);
  }
};

}  // namespace abyssal::cuda
