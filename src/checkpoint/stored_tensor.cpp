#include "checkpoint/stored_tensor.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "checkpoint/mismatch.h"
#include "core/error.h"
#include "core/numbers.h"
#include "core/vectorize.h"

namespace abyssal {
namespace {

std::string format_shape(const std::vector<int64_t>& shape) {
  std::string text;
  for (size_t i = 0; i < std::min<size_t>(shape.size(), 8); ++i)
    text += concat(i > 0 ? ", " : "", shape[i]);
  return concat('[', text, ']');
}

WeightFormat float_format(const StoredTensor& tensor) {
  if (tensor.dtype() == "F32") return WeightFormat::kF32;
  if (tensor.dtype() == "BF16") return WeightFormat::kBf16;
  if (tensor.dtype() == "F16") return WeightFormat::kF16;
  tensor.reject(concat("has the unsupported type ", quote(tensor.dtype())));
}

class FloatReader final : public TensorReader {
 public:
  explicit FloatReader(const StoredTensor& values)
      : TensorReader({float_format(values)}), values_(values) {}

  void read(int first_row, int rows, float* codes, float* /*scales*/) const override {
    widen_codes(encoding().format, values_.read_rows(first_row, rows).data(),
                rows * values_.row_width(), codes);
  }

 private:
  StoredTensor values_;
};

template <typename Integer>
class IndexReader final : public TensorReader {
 public:
  explicit IndexReader(StoredTensor values) : TensorReader({}), values_(std::move(values)) {}

  void read(int first_row, int rows, float* codes, float* /*scales*/) const override {
    const std::vector<std::byte> bytes = values_.read_rows(first_row, rows);
    for (int64_t i = 0; i < rows * values_.row_width(); ++i)
      codes[i] = static_cast<float>(load<Integer>(bytes.data(), i));
  }

 private:
  StoredTensor values_;
};

// Floats, or E8M0, in which byte n is 2^(n - 127). Its NaN, 255, thus comes out as infinity.
class Scales {
 public:
  explicit Scales(const StoredTensor& values) : values_(values) {
    if (values.dtype() != "F8_E8M0") floats_ = float_format(values);
  }

  std::vector<float> read(int first_row, int rows) const {
    const std::vector<std::byte> bytes = values_.read_rows(first_row, rows);
    std::vector<float> scales(rows * values_.row_width());
    if (floats_) {
      widen_codes(*floats_, bytes.data(), std::ssize(scales), scales.data());
    } else {
      std::ranges::transform(bytes, scales.begin(), [](std::byte exponent) {
        return std::ldexp(1.0F, std::to_integer<int>(exponent) - 127);
      });
    }
    if (!std::isfinite(max_magnitude(scales))) values_.reject("holds NaN or infinity");
    return scales;
  }

 private:
  StoredTensor values_;
  std::optional<WeightFormat> floats_;
};

class ScaledReader final : public TensorReader {
 public:
  ScaledReader(const Encoding& encoding, StoredTensor codes, const StoredTensor& scales,
               int columns)
      : TensorReader(encoding),
        codes_(std::move(codes)),
        scales_(scales),
        columns_(columns),
        blocks_(scales.row_width()) {}

  void read(int first_row, int rows, float* codes, float* scales) const override {
    const auto [format, block_rows, block_columns] = encoding();
    const int first_block = first_row / block_rows;
    const int scale_rows = (first_row + rows - 1) / block_rows - first_block + 1;
    const std::vector<float> block_scales = scales_.read(first_block, scale_rows);

    const std::vector<std::byte> bytes = codes_.read_rows(first_row, rows);
    for (int row = 0; row < rows; ++row, codes += columns_, scales += columns_) {
      widen_codes(format, bytes.data() + row * (bytes.size() / rows), columns_, codes);
      const float* scale = &block_scales[((first_row + row) / block_rows - first_block) * blocks_];
      for (int column = 0; column < columns_; column += block_columns) {
        std::fill_n(scales + column, std::min(block_columns, columns_ - column), *scale++);
      }
    }
  }

 private:
  StoredTensor codes_;
  Scales scales_;
  int columns_;
  int64_t blocks_;  // In a row.
};

// Nibble i goes to byte i.
uint64_t spread_nibbles(uint64_t eight) {
  eight = (eight | eight << 16) & 0x0000FFFF0000FFFF;
  eight = (eight | eight << 8) & 0x00FF00FF00FF00FF;
  return (eight | eight << 4) & 0x0F0F0F0F0F0F0F0F;
}

class Fp4Reader final : public TensorReader {
 public:
  Fp4Reader(StoredTensor codes, StoredTensor scales)
      : TensorReader({kFormat, 1, kBlockColumns}),
        codes_(std::move(codes)),
        scales_(std::move(scales)) {}

  void read(int first_row, int rows, float* codes, float* scales) const override {
    widen_blocks(kFormat, read_blocks(first_row, rows), codes, scales);
  }

  bool has_blocks() const override { return true; }

  std::vector<CodedBlock> read_blocks(int first_row, int rows) const override {
    const std::vector<std::byte> pairs = codes_.read_rows(first_row, rows);
    const std::vector<std::byte> exponents = scales_.read_rows(first_row, rows);
    std::vector<CodedBlock> blocks(exponents.size());
    for (int64_t b = 0; b < std::ssize(blocks); ++b) {
      std::array<uint64_t, kBlockColumns / 8> codes;
      for (int i = 0; i < std::ssize(codes); ++i)
        codes[i] = spread_nibbles(load<uint32_t>(pairs.data(), b * std::ssize(codes) + i));
      blocks[b].set_codes<kFormat>(std::bit_cast<Codes>(codes));
      blocks[b].scale = std::to_integer<uint32_t>(exponents[b]);
      if (!is_finite(kFormat, blocks[b]))
        scales_.reject("holds NaN, or a scale that could give an infinite weight");
    }
    return blocks;
  }

 private:
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;

  StoredTensor codes_;
  StoredTensor scales_;
};

}  // namespace

ABYSSAL_VECTORIZED
void widen_codes(WeightFormat format, const std::byte* __restrict bytes, int64_t count,
                 float* __restrict out) {
  if (format == WeightFormat::kF32) {
    std::memcpy(out, bytes, count * sizeof(float));
  } else if (format == WeightFormat::kBf16) {
    for (int64_t i = 0; i < count; ++i) out[i] = from_bf16(load<uint16_t>(bytes, i));
  } else if (format == WeightFormat::kF16) {
    for (int64_t i = 0; i < count; ++i) out[i] = from_f16(load<uint16_t>(bytes, i));
  } else if (format == WeightFormat::kFp8) {
    for (int64_t i = 0; i < count; ++i) out[i] = from_fp8(load<uint8_t>(bytes, i));
  } else {
    for (int64_t i = 0; i < count; ++i) {
      out[i] = static_cast<float>((load<uint8_t>(bytes, i / 2) >> (i % 2 * 4) & 15) - 8);
    }
  }
}

void widen_blocks(WeightFormat format, std::span<const CodedBlock> blocks, float* codes,
                  float* scales) {
  for (const CodedBlock& block : blocks) {
    const Levels levels = levels_of(format, block);
    for (int c = 0; c < kBlockColumns; ++c) *codes++ = levels.value(c);
  }
  std::fill_n(scales, blocks.size() * kBlockColumns, 1.0F);
}

StoredTensor::StoredTensor(const Safetensors& shard, std::string name,
                           const std::vector<int64_t>& shape)
    : file_(shard.file()), entry_(shard.tensor(name)), name_(std::move(name)) {
  if (entry_.shape != shape) {
    throw TensorMismatch("tensor ", quote(name_), " in ", file_.name(), " is ", quote(entry_.dtype),
                         " of shape ", format_shape(entry_.shape), ", but the config implies ",
                         format_shape(shape));
  }
}

std::vector<std::byte> StoredTensor::read_rows(int first, int count) const {
  const int64_t row_bytes = entry_.bytes / entry_.shape[0];
  std::vector<std::byte> bytes(count * row_bytes);
  file_.read(entry_.offset + first * row_bytes, bytes);
  return bytes;
}

void StoredTensor::reject(const std::string& complaint) const {
  fail("tensor ", quote(name_), " in ", file_.name(), ' ', complaint);
}

std::unique_ptr<TensorReader> read_floats(const StoredTensor& values) {
  return std::make_unique<FloatReader>(values);
}

std::unique_ptr<TensorReader> read_indices(const StoredTensor& values) {
  if (values.dtype() == "I64") return std::make_unique<IndexReader<int64_t>>(values);
  if (values.dtype() == "I32") return std::make_unique<IndexReader<int32_t>>(values);
  values.reject(concat("must be I64 or I32, not ", quote(values.dtype())));
}

std::unique_ptr<TensorReader> read_fp8(const StoredTensor& codes, const StoredTensor& scales,
                                       const Encoding& encoding) {
  return std::make_unique<ScaledReader>(encoding, codes, scales, codes.row_width());
}

std::unique_ptr<TensorReader> read_fp4(const StoredTensor& codes, const StoredTensor& scales) {
  if (scales.dtype() != "F8_E8M0")
    scales.reject(concat("must be F8_E8M0, not ", quote(scales.dtype())));
  return std::make_unique<Fp4Reader>(codes, scales);
}

std::unique_ptr<TensorReader> read_int4(const StoredTensor& codes, const StoredTensor& scales,
                                        int columns, int group) {
  if (codes.dtype() != "I32") codes.reject(concat("must be I32, not ", quote(codes.dtype())));
  return std::make_unique<ScaledReader>(Encoding{WeightFormat::kQ4, 1, group}, codes, scales,
                                        columns);
}

}  // namespace abyssal
