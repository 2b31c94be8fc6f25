#pragma once

#include <cstddef>

#include "core/numbers.h"
#include "core/tensor.h"

namespace abyssal {

// Lays the tensors of a forward pass end to end. With null memory it only counts their bytes, so
// the load plan's figure comes from the code that makes them.
class Arena {
 public:
  // As in Capacity: of one chunk, and of a whole batch.
  Arena(int rows, int batch_rows, void* memory)
      : rows_(rows), batch_rows_(batch_rows), memory_(static_cast<std::byte*>(memory)) {}

  int rows() const { return rows_; }
  int batch_rows() const { return batch_rows_; }
  int64_t bytes() const { return bytes_; }

  template <typename T = float>
  View<T> place(int rows, int width) {
    void* data = memory_ != nullptr ? memory_ + bytes_ : nullptr;
    bytes_ += round_up(int64_t{rows} * width * int64_t{sizeof(T)}, 256);
    return View<T>::contiguous(static_cast<T*>(data), rows, width);
  }
  template <typename T = float>
  View<T> per_row(int width) {
    return place<T>(rows_, width);
  }
  // For what must outlive a chunk's turn in a layer.
  template <typename T = float>
  View<T> per_batch_row(int width) {
    return place<T>(batch_rows_, width);
  }

 private:
  int rows_;
  int batch_rows_;
  std::byte* memory_;
  int64_t bytes_ = 0;
};

}  // namespace abyssal
