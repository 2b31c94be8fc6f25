// How kernels spread work over threads, and gather it again.
#pragma once

#include "backend/cuda/kernels/ptx.h"
#include "backend/cuda/runtime.h"
#include "core/numbers.h"

namespace abyssal::cuda {

constexpr int kLanes = 32;
constexpr int kReductionBytes = kLanes * 8;  // Of shared memory, for block_reduce and block_scan.

__device__ inline int thread() { return static_cast<int>(threadIdx.x); }
__device__ inline int threads() { return static_cast<int>(blockDim.x); }
__device__ inline int lane() { return thread() % kLanes; }
__device__ inline int warp() { return thread() / kLanes; }
__device__ inline int warps() { return threads() / kLanes; }

// Memory as a T, which it must be aligned for.
template <typename T>
__device__ T& as(void* memory) {
  return *static_cast<T*>(memory);
}

template <typename T>
__device__ const T& as(const void* memory) {
  return *static_cast<const T*>(memory);
}

struct Sum {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Largest {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  __device__ uint64_t operator()(uint64_t a, uint64_t b) const { return a > b ? a : b; }
};

// Over each run of kWidth lanes, all of which get the result.
template <int kWidth = kLanes, typename T, typename Combine>
__device__ T warp_reduce(T value, Combine combine) {
#pragma unroll
  for (int gap = kWidth / 2; gap > 0; gap /= 2)
    value = combine(value, ptx::shuffle(value, lane() ^ gap));
  return value;
}

// This and block_scan use the first kReductionBytes of shared memory.
template <typename T, typename Combine>
__device__ T block_reduce(T value, Combine combine) {
  T* by_warp = &as<T>(ptx::shared_memory());
  value = warp_reduce(value, combine);
  if (lane() == 0) by_warp[warp()] = value;
  __syncthreads();
  value = by_warp[0];
  for (int other = 1; other < warps(); ++other) value = combine(value, by_warp[other]);
  __syncthreads();
  return value;
}

template <typename T>
struct Scan {
  T before;  // The sum of the earlier threads' values.
  T total;
};

template <typename T>
__device__ Scan<T> block_scan(T value) {
  T* by_warp = &as<T>(ptx::shared_memory());
  T through = value;
  for (int gap = 1; gap < kLanes; gap *= 2) {
    const T earlier = ptx::shuffle(through, max(lane() - gap, 0));
    if (lane() >= gap) through += earlier;
  }
  if (lane() == kLanes - 1) by_warp[warp()] = through;
  __syncthreads();
  Scan<T> scan{through - value, 0};
  for (int other = 0; other < warps(); ++other) {
    if (other < warp()) scan.before += by_warp[other];
    scan.total += by_warp[other];
  }
  __syncthreads();
  return scan;
}

template <typename Body>
struct Each {
  Body body;
  int heads;
  int width;
};

template <typename Body>
__global__ void __launch_bounds__(1024, 1) each_head(const __grid_constant__ Each<Body> each) {
  const auto index = static_cast<int>(blockIdx.x);
  each.body(index / each.heads, index % each.heads);
}

template <typename Body>
__global__ void each_element(const __grid_constant__ Each<Body> each) {
  const auto index = static_cast<int>(blockIdx.x);
  const int column = static_cast<int>(blockIdx.y) * threads() + thread();
  if (column < each.width) each.body(index / each.heads, index % each.heads, column);
}

// Runs body(row, head) on a block each. `shared_bytes` come after those for reductions.
template <typename Body>
void for_each_head(const Stream& stream, int rows, int heads, int threads, int shared_bytes,
                   const Body& body) {
  stream.launch(each_head<Body>, {dim3(rows * heads), threads, kReductionBytes + shared_bytes},
                Each<Body>{body, heads, 0});
}

template <typename T>
__device__ T* shared_array() {
  return &as<T>(ptx::shared_memory() + kReductionBytes);
}

inline int threads_for(int width, int most = 256) {
  return std::clamp(round_up(width, kLanes), kLanes, most);
}

// Runs body(row, head, column) on a thread each, with 32 neighbouring columns in a warp.
template <typename Body>
void for_each_element(const Stream& stream, int rows, int heads, int width, const Body& body) {
  const int threads = threads_for(width);
  stream.launch(each_element<Body>, {dim3(rows * heads, ceil_div(width, threads)), threads},
                Each<Body>{body, heads, width});
}

}  // namespace abyssal::cuda
