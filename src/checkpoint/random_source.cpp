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

  void read(ReadBuffer& /*buffer*/, int /*first_row*/, int rows, float* codes,
            float* /*scales*/) const override {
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

  void read(ReadBuffer& /*buffer*/, int first_row, int rows, float* codes,
            float* scales) const override {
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

class RandomFp4Reader final : public TensorReader {
 public:
  RandomFp4Reader(const Part& part, float deviation)
      : TensorReader({WeightFormat::kMxfp4, 1, kBlockColumns}),
        seed_(std::hash<std::string>()(part.tensor)),
        columns_(part.columns),
        scale_(bits_of(deviation / 2) >> 23) {}  // FP4's values have a deviation near 3.

  bool has_blocks() const override { return true; }

  std::vector<CodedBlock> read_blocks(ReadBuffer& /*buffer*/, int first_row,
                                      int rows) const override {
    const int64_t in_row = ceil_div(columns_, kBlockColumns);
    std::vector<CodedBlock> blocks(rows * in_row);
    for (int64_t draw = 2 * in_row * first_row; CodedBlock & block : blocks) {
      store(block.bits.data(), 0, random_bits(seed_, draw++));
      store(block.bits.data(), 1, random_bits(seed_, draw++));
      block.scale = scale_;
    }
    return blocks;
  }

  void read(ReadBuffer& buffer, int first_row, int rows, float* codes,
            float* scales) const override {
    std::fill_n(scales, int64_t{rows} * columns_, 1.0F);
    for (int column = 0; const CodedBlock& block : read_blocks(buffer, first_row, rows)) {
      const Levels levels = levels_of(WeightFormat::kMxfp4, block);
      for (int i = 0; i < kBlockColumns && column < columns_; ++i, ++column)
        *codes++ = levels.value(i);
      column %= columns_;
    }
  }

 private:
  uint64_t seed_;
  int columns_;
  uint32_t scale_;
};

// Each row counts up from a random start, in equal steps, so that it repeats no index.
class RandomIndexReader final : public TensorReader {
 public:
  explicit RandomIndexReader(const Part& part) : TensorReader({}), part_(part) {}

  void read(ReadBuffer& /*buffer*/, int first_row, int rows, float* codes,
            float* /*scales*/) const override {
    const uint64_t seed = std::hash<std::string>()(part_.tensor);
    const uint64_t bound = part_.index_bound;
    for (int64_t row = first_row; row < first_row + rows; ++row) {
      const uint64_t start = random_bits(seed, 2 * row) % bound;
      const uint64_t step = 1 + random_bits(seed, 2 * row + 1) % (bound / part_.columns);
      for (int i = 0; i < part_.columns; ++i)
        *codes++ = static_cast<float>((start + i * step) % bound);
    }
  }

 private:
  Part part_;
};

class RandomRows final : public RowReader {
 public:
  explicit RandomRows(const Part& part)
      : RowReader(RowType::named(RowType::kFp8, part.columns).value()),
        seed_(std::hash<std::string>()(part.tensor)) {}

  void read(int64_t first, int count, std::byte* out, int64_t stride) const override {
    constexpr uint64_t kBelowTwo = 0xBFBFBFBFBFBFBFBF;  // Clears each code's highest exponent bit.
    constexpr std::byte kScaleOfOne{127};
    const int columns = type().columns();
    for (int64_t row = first; row < first + count; ++row, out += stride) {
      for (int i = 0; i < columns; i += 8) {
        const uint64_t codes = random_bits(seed_ + row, i) & kBelowTwo;
        std::memcpy(out + i, &codes, std::min(8, columns - i));
      }
      std::fill(out + columns, out + type().bytes(), kScaleOfOne);
    }
  }

 private:
  uint64_t seed_;
};

}  // namespace

std::unique_ptr<RowReader> RandomSource::open_rows(const Part& part) {
  return std::make_unique<RandomRows>(part);
}

Encoding RandomSource::encoding_for(Role role) const {
  const bool projection = role != Role::kEmbedding && role != Role::kHead &&
                          role != Role::kRouter && role != Role::kDraftJoin &&
                          role != Role::kCompressor && role != Role::kVector;
  if (projection && storage_.fp8_block_rows > 0) {
    return {WeightFormat::kFp8, storage_.fp8_block_rows, storage_.fp8_block_columns};
  }
  if (role == Role::kRoutedExpert && storage_.int4_group > 0) {
    return {WeightFormat::kQ4, 1, storage_.int4_group};
  }
  return {storage_.floats};
}

std::unique_ptr<TensorReader> RandomSource::open(const Part& part, Role role) {
  const auto is_one_of = [&](std::initializer_list<const char*> endings) {
    return std::ranges::any_of(endings,
                               [&](const char* end) { return part.tensor.ends_with(end); });
  };
  if (part.index_bound > 0) return std::make_unique<RandomIndexReader>(part);
  if (part.columns == 0) return std::make_unique<ConstantReader>(is_one_of({"bias"}) ? 0 : 1);
  // A token's embedding outweighs all that the layers add to it, so routing follows the token and
  // spreads over every expert, as it does in a trained model.
  const bool adds_to_stream =
      is_one_of({"o_proj.weight", "down_proj.weight", "wo_b.weight", "w2.weight"});
  const double fan_in =
      role == Role::kEmbedding ? 1 : part.columns * (adds_to_stream ? 2.0 * layers_ : 1);
  const auto deviation = static_cast<float>(1 / std::sqrt(fan_in));
  if (role == Role::kRoutedExpert && storage_.fp4_experts)
    return std::make_unique<RandomFp4Reader>(part, deviation);
  return std::make_unique<RandomReader>(encoding_for(role), part, deviation);
}

}  // namespace abyssal
