// What the CUDA back end holds for others.
#pragma once

#include "backend/backend.h"
#include "backend/cuda/kernels/caches.h"
#include "backend/cuda/kernels/product.h"

namespace abyssal::cuda {

struct DeviceBuffer final : Buffer {
  explicit DeviceBuffer(Memory memory) : memory(std::move(memory)) {}
  void* data() const override { return memory.get(); }

  Memory memory;
};

struct DeviceMatrix final : Matrix {
  DeviceMatrix(const MatrixLayout& layout, Memory memory, Memory grid)
      : weights(Weights::of(layout, memory.get(), reinterpret_cast<const uint32_t*>(grid.get()))),
        memory(std::move(memory)),
        grid(std::move(grid)) {}
  const MatrixLayout& layout() const override { return weights.layout; }

  Weights weights;
  Memory memory;
  Memory grid;
};

template <typename Contents>
struct DeviceCache final : KvCache {
  DeviceCache(const RecordSpec& spec, const Contents& contents, Memory memory)
      : KvCache(spec), contents(contents), memory(std::move(memory)) {}

  Contents contents;
  Memory memory;
};

inline const Weights& weights_of(const Matrix& matrix) {
  return static_cast<const DeviceMatrix&>(matrix).weights;
}

inline const Records& records_of(const KvCache& cache) {
  return static_cast<const DeviceCache<Records>&>(cache).contents;
}

inline const IndexKeys& index_keys_of(const KvCache& cache) {
  return static_cast<const DeviceCache<IndexKeys>&>(cache).contents;
}

}  // namespace abyssal::cuda
