// Readers for the ways in which checkpoints store a tensor.
#pragma once

#include <cmath>
#include <memory>
#include <span>

#include "checkpoint/safetensors.h"
#include "checkpoint/weight_source.h"

namespace abyssal {

// A tensor of a shard that is known to have the shape that the config implies.
class StoredTensor {
 public:
  StoredTensor(const Safetensors& shard, std::string name, const std::vector<int64_t>& shape);

  const std::string& dtype() const { return entry_.dtype; }
  int64_t row_width() const { return entry_.shape.size() == 2 ? entry_.shape[1] : 1; }
  int64_t row_bytes() const { return entry_.bytes / entry_.shape[0]; }
  const std::byte* read_rows(ReadBuffer& buffer, int first, int count) const;
  RowPieces pieces() const { return {&file_, entry_.offset, static_cast<int>(row_bytes())}; }
  [[noreturn]] void reject(const std::string& complaint) const;

 private:
  const File& file_;
  const TensorEntry& entry_;
  std::string name_;
};

// Byte n is 2^(n - 127). Its NaN, 255, thus comes out as infinity.
inline float from_e8m0(std::byte scale) {
  return std::ldexp(1.0F, std::to_integer<int>(scale) - 127);
}

// From floats of any width, or from INT4.
void widen_codes(WeightFormat format, const std::byte* bytes, int64_t count, float* out);

// Whole values, with scales of 1.
void widen_blocks(WeightFormat format, std::span<const CodedBlock> blocks, float* codes,
                  float* scales);

// F32, F16 or BF16.
std::unique_ptr<TensorReader> read_floats(const StoredTensor& values);

// I32 or I64, as floats.
std::unique_ptr<TensorReader> read_indices(const StoredTensor& values);

// Rows of that many columns, which no file holds as a tensor.
std::unique_ptr<TensorReader> read_given(std::vector<float> values, int columns);

// E4M3 with one scale a block, a float or E8M0. Blocks at the edges are ragged, not padded.
std::unique_ptr<TensorReader> read_fp8(const StoredTensor& codes, const StoredTensor& scales,
                                       const Encoding& encoding);

// DeepSeek V4's FP4: two to a byte from the low bits up, with an E8M0 scale for each 32.
std::unique_ptr<TensorReader> read_fp4(const StoredTensor& codes, const StoredTensor& scales);

// compressed-tensors' INT4: eight to an int32 from the low bits up, each 8 too high.
std::unique_ptr<TensorReader> read_int4(const StoredTensor& codes, const StoredTensor& scales,
                                        int columns, int group);

}  // namespace abyssal
