#include "checkpoint/random_source.h"

#include <algorithm>
#include <cmath>
#include <functional>

#include "core/random.h"
#include "formats/packed_matrix.h"

namespace abyssal {
namespace {

class ConstantReader final : public TensorReader {
 public:
  explicit ConstantReader(float value) : TensorReader({}), value_(value) {}

  void read(int /*first_row*/, int rows, float* codes, float* /*scales*/) const override {
    std::fill_n(codes, rows, value_);
  }

 private:
  float value_;
};

class RandomReader final : public TensorReader {
 public:
  RandomReader(const Encoding& encoding, const Part& part, float deviation)
      : TensorReader(encoding),
        seed_(std::hash<std::string>()(part.tensor)),
        columns_(part.columns),
        limit_(deviation * std::sqrt(3.0F)) {}

  void read(int first_row, int rows, float* codes, float* scales) const override {
    const WeightFormat format = encoding().format;
    const float largest_code = !has_scales(format) ? limit_ : is_integer(format) ? 7 : kFp8Max;
    for (int row = 0; row < rows; ++row) {
      fill_random(seed_ + first_row + row, largest_code, codes + row * columns_, columns_);
    }
    if (has_scales(format)) std::fill_n(scales, rows * columns_, limit_ / largest_code);
  }

 private:
  uint64_t seed_;
  int64_t columns_;
  float limit_;
};

}  // namespace

Encoding RandomSource::encoding_for(Role role) const {
  const bool projection = role != Role::kEmbedding && role != Role::kHead &&
                          role != Role::kRouter && role != Role::kDraftJoin;
  if (projection && storage_.fp8_block_rows > 0) {
    return {WeightFormat::kFp8, storage_.fp8_block_rows, storage_.fp8_block_columns};
  }
  if (role == Role::kRoutedExpert && storage_.int4_group > 0) {
    return {WeightFormat::kQ4, 1, storage_.int4_group};
  }
  return {storage_.floats};
}

std::unique_ptr<TensorReader> RandomSource::open(const Part& part, Role role) {
  if (role == Role::kVector)
    return std::make_unique<ConstantReader>(part.tensor.ends_with("bias") ? 0 : 1);
  // A token's embedding outweighs all that the layers add to it, so routing follows the token and
  // spreads over every expert, as it does in a trained model.
  const bool adds_to_stream =
      part.tensor.ends_with("o_proj.weight") || part.tensor.ends_with("down_proj.weight");
  const double fan_in =
      role == Role::kEmbedding ? 1 : part.columns * (adds_to_stream ? 2.0 * layers_ : 1);
  return std::make_unique<RandomReader>(encoding_for(role), part, 1 / std::sqrt(fan_in));
}

}  // namespace abyssal
