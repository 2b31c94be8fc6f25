// Files keep a row's weights together, and panels keep the rows innermost. So repacking transposes
// 16 bytes of a few rows, and then works on vectors whose lanes are rows. Every CPU has vectors of
// this size, and they are wide enough to keep up with memory.
#pragma once

#include <utility>

#include "core/numbers.h"
#include "core/vectorize.h"

namespace abyssal {

// 16 bytes of each of as many rows as that has elements, turned so that lines[c] is column c.
template <typename T>
struct Transposed {
  using Line __attribute__((vector_size(16))) = T;
  static constexpr int kSize = 16 / sizeof(T);

  ABYSSAL_INLINE Transposed(const std::byte* first, int64_t row_stride) {
#pragma GCC unroll 16
    for (int row = 0; row < kSize; ++row) std::memcpy(&lines[row], first + row * row_stride, 16);
#pragma GCC unroll 4
    for (int done = 1; done < kSize; done *= 2) riffle(std::make_index_sequence<kSize>());
  }

  Line lines[kSize];

 private:
  template <size_t... kLane>
  ABYSSAL_INLINE void riffle(std::index_sequence<kLane...>) {
    const Line before[] = {lines[kLane]...};
#pragma GCC unroll 8
    for (int64_t i = 0; i < kSize / 2; ++i) {
      const Line a = before[i];
      const Line b = before[i + kSize / 2];
      lines[2 * i] = __builtin_shufflevector(a, b, (kLane / 2 + kLane % 2 * kSize)...);
      lines[2 * i + 1] =
          __builtin_shufflevector(a, b, (kSize / 2 + kLane / 2 + kLane % 2 * kSize)...);
    }
  }
};

constexpr int kLaneRows = 4;
using RowWords __attribute__((vector_size(16))) = uint32_t;  // One of each of those rows.

// The processor can't foresee a transposition's strides. So while a panel is repacked, this fetches
// the rows of the next and the room for it, bit by bit. What lies there need not exist.
class Lookahead {
 public:
  Lookahead(const std::byte* rows, const std::byte* panel, int64_t bytes)
      : rows_(reinterpret_cast<uintptr_t>(rows) + bytes),
        panel_(reinterpret_cast<uintptr_t>(panel) + bytes) {}

  template <int kBytes>
  ABYSSAL_INLINE void advance() {
#pragma GCC unroll 16
    for (int at = 0; at < kBytes; at += 64) {
      __builtin_prefetch(std::bit_cast<const void*>(rows_ + at), 0, 2);
      __builtin_prefetch(std::bit_cast<const void*>(panel_ + at), 0, 2);
    }
    rows_ += kBytes;
    panel_ += kBytes;
  }

 private:
  uintptr_t rows_;
  uintptr_t panel_;
};

inline bool any_of(RowWords words) { return (words[0] | words[1] | words[2] | words[3]) != 0; }

// Swaps the bits of `mask` with those `distance` above them.
ABYSSAL_INLINE RowWords swap_bits(RowWords words, uint32_t mask, int distance) {
  const RowWords differing = (words ^ words >> distance) & mask;
  return words ^ differing ^ differing << distance;
}

}  // namespace abyssal
