// Plain descriptions of what kernels read and write.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "core/numbers.h"
#include "core/tensor.h"

namespace abyssal::cuda {

enum class Element : uint8_t { kF32, kBf16, kF16, kFp8, kInt8 };

constexpr int bytes_of(Element element) {
  if (element == Element::kF32) return 4;
  return element == Element::kBf16 || element == Element::kF16 ? 2 : 1;
}

__host__ __device__ inline float read(const void* array, Element element, int64_t index) {
  if (element == Element::kF32) return static_cast<const float*>(array)[index];
  if (element == Element::kBf16) return from_bf16(static_cast<const uint16_t*>(array)[index]);
  if (element == Element::kF16) return from_f16(static_cast<const uint16_t*>(array)[index]);
  if (element == Element::kFp8) return from_fp8(static_cast<const uint8_t*>(array)[index]);
  return static_cast<const int8_t*>(array)[index];
}

__host__ __device__ inline void write(void* array, Element element, int64_t index, float value) {
  if (element == Element::kF32) {
    static_cast<float*>(array)[index] = value;
  } else if (bytes_of(element) == 2) {
    static_cast<uint16_t*>(array)[index] =
        element == Element::kF16 ? to_f16(value) : to_bf16(value);
  } else {
    static_cast<uint8_t*>(array)[index] =
        element == Element::kFp8 ? to_fp8(value) : round_to_int(value);
  }
}

// [rows, heads, width] of any element type. Strides are in elements.
struct Operand {
  void* data = nullptr;
  Element element = Element::kF32;
  int width = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  static Operand of(Tensor tensor) {
    return {tensor.data, Element::kF32, tensor.width, tensor.row_stride, tensor.head_stride};
  }

  // The same from that row, head and column on.
  Operand from(int64_t row, int64_t head = 0, int column = 0) const {
    if (data == nullptr) return *this;
    return {static_cast<std::byte*>(data) + index(row, head, column) * bytes_of(element), element,
            width - column, row_stride, head_stride};
  }

  constexpr int64_t index(int64_t row, int64_t head, int column) const {
    return row * row_stride + head * head_stride + column;
  }
  __host__ __device__ float get(int row, int head, int column) const {
    return read(data, element, index(row, head, column));
  }
  __host__ __device__ void set(int row, int head, int column, float value) const {
    write(data, element, index(row, head, column), value);
  }
};

// One row of a batch. All that changes from step to step is here and in the page tables, in device
// memory, so a replayed graph follows it. A row with no keys is padding.
struct Row {
  int32_t keys = 0;       // It sees the positions below this.
  int32_t first_key = 0;  // And none below this one.
  int32_t table = 0;      // Where its page table starts; without tables, its first page.
  int32_t rank = 0;       // Rows before it, and
  int32_t left = 1;       // rows from it on, that have the same table.
  int32_t written = -1;   // The position of its own record, if it has one.
};

struct Rows {
  const Row* data = nullptr;
  int count = 0;
  int widest = 1;  // The most that have one table.
  const int32_t* tables = nullptr;

  Rows slice(int first, int size) const { return {data + first, size, widest, tables}; }
};

// Where a position lies. A page outside the cache is a hole, which is never read.
struct Slot {
  int32_t page = -1;
  int32_t token = 0;
};

// Strides are in bytes.
struct Pages {
  std::byte* data = nullptr;
  int count = 0;
  int tokens = 1;  // In each.
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t group_stride = 0;

  constexpr Slot find(const int32_t* tables, int table, int position) const {
    if (position < 0) return {};
    const int index = table + position / tokens;
    return {tables != nullptr ? tables[index] : index, position % tokens};
  }
  constexpr bool holds(Slot slot) const { return slot.page >= 0 && slot.page < count; }
  constexpr int64_t offset(Slot slot, int group = 0) const {
    return slot.page * page_stride + slot.token * token_stride + group * group_stride;
  }
};

}  // namespace abyssal::cuda
