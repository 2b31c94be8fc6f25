#pragma once

#include <cstdint>

namespace abyssal {

// A view of [rows, heads, width] elements in a back end's memory, of which only the last axis must
// be contiguous. It owns nothing, and only its back end may follow the pointer.
template <typename T>
struct View {
  T* data = nullptr;
  int rows = 0;
  int heads = 1;
  int width = 0;
  int64_t row_stride = 0;
  int64_t head_stride = 0;

  static View contiguous(T* data, int rows, int width) {
    return {data, rows, 1, width, width, width};
  }

  constexpr T* at(int row, int head = 0) const {
    return data + row * row_stride + head * head_stride;
  }

  View slice_rows(int first, int count) const {
    return {at(first), count, heads, width, row_stride, head_stride};
  }

  View first_rows(int count) const { return slice_rows(0, count); }

  // The same columns of every head.
  View columns(int first, int count) const {
    return {data + first, rows, heads, count, row_stride, head_stride};
  }

  // [rows, 1, count * w] as [rows, count, w].
  View split_heads(int count) const {
    return {data, rows, count, width / count, row_stride, width / count};
  }

  // One row seen `count` times.
  View repeat_row(int count) const { return {data, count, heads, width, 0, head_stride}; }
};

using Tensor = View<float>;
using IndexTensor = View<int32_t>;

}  // namespace abyssal
