// Checked reading of a caller's arrays, and the making of results.
#pragma once

#include <array>
#include <initializer_list>
#include <span>
#include <string_view>

#include "abyssal/ops.h"
#include "backend/batch.h"
#include "core/error.h"
#include "core/numbers.h"

namespace abyssal::ops {

constexpr int kMaxKeys = 1 << 30;  // That one query reads.

int element_bytes(DType dtype);

// What one axis must be: that size, or any, which a message shows by its name.
struct Axis {
  Axis(int size) : size(size) {}
  Axis(const char* name) : name(name) {}

  int size = -1;
  const char* name = nullptr;
};

class Argument {
 public:
  // Throws unless the array has one of the types, and the axes.
  Argument(const char* name, const Array& array, std::initializer_list<DType> dtypes,
           std::initializer_list<Axis> axes);

  const char* name() const { return name_; }
  DType dtype() const { return dtype_; }
  int size(int axis) const { return sizes_[axis]; }
  int64_t byte_stride(int axis) const { return strides_[axis]; }
  // The same, but 0 for an axis that is never stepped along.
  int64_t stride_used(int axis) const { return sizes_[axis] > 1 ? strides_[axis] : 0; }
  bool contiguous() const;

  // The same with an axis of one in front.
  Argument batched() const;
  // Throws unless the last axis is contiguous.
  Argument with_dense_rows() const;

  std::byte* at(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return data_ + i * strides_[0] + j * strides_[1] + k * strides_[2];
  }

  int32_t integer(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return load<int32_t>(at(i, j, k));
  }
  // The same, but throws unless it is from `least` to `most`. `why` says where that bound is from.
  int32_t bounded(int64_t least, int64_t most, std::string_view why, int i, int j = 0) const;
  // Widens the whole of the last axis, from its first element on.
  void widen(const std::byte* first, float* out) const;

 private:
  static constexpr int kMaxAxes = 4;

  const char* name_;
  std::byte* data_;
  DType dtype_;
  int axes_;
  std::array<int, kMaxAxes> sizes_{};
  std::array<int64_t, kMaxAxes> strides_{};
};

// [sequences, pages].
Argument block_table_of(const Array& block_table, int sequences);

// Only the entries in use are looked at.
class PageTables {
 public:
  PageTables(const Argument& table, int pages, int page_tokens)
      : table_(table), pages_(pages), page_tokens_(page_tokens) {}

  const Argument& table() const { return table_; }
  int most_tokens() const {
    return static_cast<int>(std::min<int64_t>(int64_t{table_.size(1)} * page_tokens_, kMaxKeys));
  }
  // The pages that hold a sequence's first `tokens`. Throws if one is not in the cache.
  std::span<const PageId> of(int sequence, int tokens) const;

 private:
  Argument table_;
  int pages_;
  int page_tokens_;
};

// Where one thing of each token lies. Strides are in bytes.
struct TokenGrid {
  const std::byte* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
};

// A caller's index keys.
struct KeyGrid {
  DType dtype;
  int pages;
  int page_tokens;
  TokenGrid keys;
  TokenGrid scales = {};  // Only FP8 has them.
};

// For the product of two sizes, which must count in an int.
int checked_product(const char* name, int a, int b);

// Rows of the last axis start at multiples of `row_alignment` elements. Without `allocate`, it is
// zeros in host memory.
Array make_result(DType dtype, std::vector<int64_t> shape, int row_alignment = 1,
                  const std::function<std::shared_ptr<void>(int64_t bytes)>& allocate = {});

// Rounds to BF16 or FP16.
void narrow(std::span<const float> values, float factor, DType dtype, std::byte* out);

}  // namespace abyssal::ops
