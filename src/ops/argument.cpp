#include "ops/argument.h"

#include <algorithm>
#include <cstdlib>

namespace abyssal::ops {
namespace {

constexpr double kMaxResultBytes = 0x1p40;

std::string_view name_of(DType dtype) {
  constexpr std::array kNames = {"float32", "float16", "bfloat16", "float8_e4m3fn",
                                 "int32",   "int8",    "uint8"};
  return kNames.at(static_cast<int>(dtype));
}

template <typename Items, typename Word>
std::string join(const Items& items, const char* separator, const Word& word) {
  std::string text;
  for (const auto& item : items) text += concat(text.empty() ? "" : separator, word(item));
  return text;
}

bool fits(const Axis& axis, int64_t size) {
  return size >= 0 && size <= INT32_MAX && (axis.name != nullptr || axis.size == size);
}

std::vector<int64_t> dense_strides(const std::vector<int64_t>& shape, int row_alignment) {
  std::vector<int64_t> strides(shape.size(), 1);
  for (size_t axis = shape.size() - 1; axis > 0; --axis) {
    const int64_t size = std::max<int64_t>(shape[axis], 1);
    strides[axis - 1] =
        axis == shape.size() - 1 ? round_up(size, row_alignment) : size * strides[axis];
  }
  return strides;
}

template <typename Code, typename Widen>
void widen_all(const std::byte* codes, int64_t stride, int count, float* out, const Widen& widen) {
  if (stride == sizeof(Code)) {
    for (int i = 0; i < count; ++i) out[i] = widen(load<Code>(codes, i));
  } else {
    for (int i = 0; i < count; ++i) out[i] = widen(load<Code>(codes + i * stride));
  }
}

}  // namespace

int element_bytes(DType dtype) {
  if (dtype == DType::kFloat32 || dtype == DType::kInt32) return 4;
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16 ? 2 : 1;
}

Argument::Argument(const char* name, const Array& array, std::initializer_list<DType> dtypes,
                   std::initializer_list<Axis> axes)
    : name_(name),
      data_(static_cast<std::byte*>(array.data)),
      dtype_(array.dtype),
      axes_(static_cast<int>(axes.size())) {
  if (std::ranges::find(dtypes, dtype_) == dtypes.end())
    fail(name, " must have dtype ", join(dtypes, " or ", name_of), ", not ", name_of(dtype_));
  if (!std::ranges::equal(axes, array.shape, fits)) {
    const auto word = [](const Axis& axis) { return axis.name ? axis.name : concat(axis.size); };
    fail(name, " must have shape [", join(axes, ", ", word), "], not [",
         join(array.shape, ", ", std::identity()), "]");
  }
  require(array.strides.empty() || array.strides.size() == axes.size(), name,
          " must have a stride for each axis");
  require(data_ != nullptr || std::ranges::count(array.shape, 0) > 0, name, " has no data");
  const std::vector<int64_t> strides =
      array.strides.empty() ? dense_strides(array.shape, 1) : array.strides;
  for (int axis = 0; axis < axes_; ++axis) {
    sizes_[axis] = static_cast<int>(array.shape[axis]);
    strides_[axis] = strides[axis] * element_bytes(dtype_);
  }
}

Argument Argument::batched() const {
  Argument result = *this;
  std::shift_right(result.sizes_.begin(), result.sizes_.end(), 1);
  std::shift_right(result.strides_.begin(), result.strides_.end(), 1);
  result.sizes_[0] = 1;
  result.axes_ += 1;
  return result;
}

bool Argument::contiguous() const {
  if (std::count(sizes_.begin(), sizes_.begin() + axes_, 0) > 0) return true;
  int64_t dense = element_bytes(dtype_);
  for (int axis = axes_ - 1; axis >= 0; dense *= sizes_[axis--]) {
    if (sizes_[axis] > 1 && strides_[axis] != dense) return false;
  }
  return true;
}

Argument Argument::with_dense_rows() const {
  require(sizes_[axes_ - 1] <= 1 || strides_[axes_ - 1] == element_bytes(dtype_) ||
              std::count(sizes_.begin(), sizes_.begin() + axes_, 0) > 0,
          name_, " must be contiguous along its last axis");
  return *this;
}

int32_t Argument::bounded(int64_t least, int64_t most, std::string_view why, int i, int j) const {
  const int32_t value = integer(i, j);
  if (value >= least && value <= most) return value;
  fail(name_, "[", i, axes_ > 1 ? concat(", ", j) : "", "] is ", value, ", but must be from ",
       least, " to ", most, " (", why, ")");
}

void Argument::widen(const std::byte* first, float* out) const {
  const int64_t stride = strides_[axes_ - 1];
  const int count = sizes_[axes_ - 1];
  if (dtype_ == DType::kFloat32) {
    widen_all<float>(first, stride, count, out, std::identity());
  } else if (dtype_ == DType::kBFloat16) {
    widen_all<uint16_t>(first, stride, count, out, [](uint16_t code) { return from_bf16(code); });
  } else if (dtype_ == DType::kFloat16) {
    widen_all<uint16_t>(first, stride, count, out, [](uint16_t code) { return from_f16(code); });
  } else {
    widen_all<uint8_t>(first, stride, count, out, [](uint8_t code) { return from_fp8(code); });
  }
}

Argument block_table_of(const Array& block_table, int sequences) {
  return Argument("block_table", block_table, {DType::kInt32}, {sequences, "pages"})
      .with_dense_rows();
}

std::span<const PageId> PageTables::of(int sequence, int tokens) const {
  const size_t used = tokens == 0 ? 0 : (tokens - 1) / page_tokens_ + 1;
  for (size_t page = 0; page < used; ++page)
    table_.bounded(0, pages_ - 1, "the cache's pages", sequence, static_cast<int>(page));
  return {reinterpret_cast<const PageId*>(table_.at(sequence)), used};
}

int checked_product(const char* name, int a, int b) {
  constexpr int kMost = 1 << 30;
  require(int64_t{a} * b <= kMost, name, " is too large: ", a, " times ", b, " is over ", kMost);
  return a * b;
}

Array make_result(DType dtype, std::vector<int64_t> shape, int row_alignment,
                  const std::function<std::shared_ptr<void>(int64_t bytes)>& allocate) {
  double most_bytes = element_bytes(dtype);
  for (const int64_t size : shape) most_bytes *= static_cast<double>(std::max<int64_t>(size, 1));
  require(most_bytes <= kMaxResultBytes, "a result of shape [", join(shape, ", ", std::identity()),
          "] is too large");
  std::vector<int64_t> strides = dense_strides(shape, row_alignment);
  const int64_t bytes = std::max<int64_t>(shape[0] * strides[0], 1) * element_bytes(dtype);
  // Large blocks come untouched from the system, so parts that are never written cost nothing.
  auto owner = allocate ? allocate(bytes) : std::shared_ptr<void>(std::calloc(bytes, 1), std::free);
  if (!owner) fail("there is no memory for a result of ", format_bytes(bytes));
  void* data = owner.get();
  return {data, dtype, std::move(shape), std::move(strides), std::move(owner)};
}

void narrow(std::span<const float> values, float factor, DType dtype, std::byte* out) {
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const float value = values[i] * factor;
    store(out, i, dtype == DType::kBFloat16 ? to_bf16(value) : to_f16(value));
  }
}

}  // namespace abyssal::ops
