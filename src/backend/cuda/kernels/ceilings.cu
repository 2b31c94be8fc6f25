#include "backend/cuda/kernels/ceilings.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kBlocksPerProcessor = 4;
constexpr int kChains = 8;

// Results are stored only if they have this value, which keeps the work without the traffic.
constexpr uint32_t kUnlikely = 0x12345679;

struct CeilingParams {
  std::byte* memory;
  int64_t count;
};

__global__ void read_all(const CeilingParams params) {
  const uint4* chunks = &as<uint4>(params.memory);
  uint32_t mixed = 0;
#pragma unroll 8
  for (int64_t i = blockIdx.x * kThreads + thread(); i < params.count; i += gridDim.x * kThreads) {
    const uint4 chunk = chunks[i];
    mixed ^= chunk.x ^ chunk.y ^ chunk.z ^ chunk.w;
  }
  if (mixed == kUnlikely) as<uint32_t>(params.memory) = mixed;
}

template <typename Sum>
__global__ void multiply_in_registers(const CeilingParams params) {
  const uint32_t bits = 0x3C013C01U + thread() * 0x10003U;
  const uint32_t a[4] = {bits, bits + 1, bits + 2, bits + 3};
  Sum sums[kChains][4] = {};
  for (int64_t round = 0; round < params.count; ++round) {
#pragma unroll
    for (int chain = 0; chain < kChains; ++chain) ptx::mma(sums[chain], a, bits + chain, bits);
  }
  uint32_t mixed = 0;
#pragma unroll
  for (int i = 0; i < 4 * kChains; ++i) mixed ^= std::bit_cast<uint32_t>(sums[i / 4][i % 4]);
  if (mixed == kUnlikely) as<uint32_t>(params.memory) = mixed;
}

// Returns how many warps run.
int64_t launch(const Stream& stream, void (*kernel)(CeilingParams), const CeilingParams& params) {
  const int blocks = kBlocksPerProcessor * stream.device().processors;
  stream.launch(kernel, {dim3(blocks), kThreads}, params);
  return blocks * kThreads / kLanes;
}

}  // namespace

void read_loop(const Stream& stream, std::byte* memory, int64_t bytes) {
  launch(stream, read_all, {memory, bytes / 16});
}

int64_t bf16_loop(const Stream& stream, std::byte* memory, int rounds) {
  return launch(stream, multiply_in_registers<float>, {memory, rounds}) * rounds * kChains * 2048;
}

int64_t int8_loop(const Stream& stream, std::byte* memory, int rounds) {
  return launch(stream, multiply_in_registers<int32_t>, {memory, rounds}) * rounds * kChains * 4096;
}

const void* any_kernel() { return reinterpret_cast<void*>(read_all); }

}  // namespace abyssal::cuda
