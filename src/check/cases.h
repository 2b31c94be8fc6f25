// The suite's problems, and what they are built from.
#pragma once

#include <deque>
#include <optional>

#include "check/suite.h"
#include "core/memory.h"

namespace abyssal::check {

// Float32 sums in another order.
constexpr double kRounding = 2e-5;

void add_row_operations(std::vector<Operation>& operations);
void add_product_operations(std::vector<Operation>& operations);
void add_attention_operations(std::vector<Operation>& operations);
void add_indexer_operations(std::vector<Operation>& operations);
void add_compressor_operations(std::vector<Operation>& operations);
void add_stream_operations(std::vector<Operation>& operations);
void add_sampling_operations(std::vector<Operation>& operations);

// Makes the same seeded operands on any back end, and keeps them alive. Tensors are strided, with
// NaN in the gaps, so that a stray read or write shows.
class Operands {
 public:
  explicit Operands(Backend& backend) : backend_(backend) {}

  Tensor random(int rows, int heads, int width, float limit = 1);
  Tensor poisoned(int rows, int heads, int width);
  Tensor contiguous(int rows, const std::vector<float>& values);
  IndexTensor indices(int rows, const std::vector<int32_t>& values);
  // Uses every code of the format, with a different scale in each block. Outputs come out near one.
  std::unique_ptr<Matrix> matrix(const MatrixLayout& layout, bool for_cpu = false);

  // One row for each head, with the gap after it.
  Outcome outcome(Tensor tensor);

 private:
  Tensor strided(int rows, int heads, int width, std::optional<float> limit);

  Backend& backend_;
  uint64_t seed_ = 0;
  std::deque<Owned<float>> floats_;
  std::deque<Owned<int32_t>> integers_;
  std::deque<Mapping> weights_;
};

}  // namespace abyssal::check
