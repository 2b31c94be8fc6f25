#include "checkpoint/stored_tensor.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "checkpoint/mismatch.h"
#include "core/error.h"
#include "core/numbers.h"
#include "core/vectorize.h"
#include "formats/repack.h"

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

// Of one tensor of values or codes. Any scales lie in another.
class PlainReader : public TensorReader {
 public:
  PlainReader(const Encoding& encoding, StoredTensor values)
      : TensorReader(encoding), values_(std::move(values)) {}

  int64_t row_bytes() const override { return values_.row_bytes(); }
  void fetch(ReadBuffer& buffer, int first_row, int rows) const override {
    values_.read_rows(buffer, first_row, rows);
  }

 protected:
  const StoredTensor& values() const { return values_; }

  // From that column on.
  PlainRows panel_rows(ReadBuffer& buffer, int first_row, int64_t first_column) const {
    return {values_.read_rows(buffer, first_row, kPanelRows) +
                first_column * traits(encoding().format).bits / 8,
            row_bytes()};
  }

 private:
  StoredTensor values_;
};

class FloatReader final : public PlainReader {
 public:
  explicit FloatReader(const StoredTensor& values) : PlainReader({float_format(values)}, values) {}

  void read(ReadBuffer& buffer, int first_row, int rows, float* codes,
            float* /*scales*/) const override {
    widen_codes(encoding().format, values().read_rows(buffer, first_row, rows),
                rows * values().row_width(), codes);
  }

  bool read_panel(ReadBuffer& buffer, int first_row, int first_column, const MatrixLayout& layout,
                  std::byte* panel) const override {
    repack_floats(layout, panel_rows(buffer, first_row, first_column), panel);
    return true;
  }
};

template <typename Integer>
class IndexReader final : public PlainReader {
 public:
  explicit IndexReader(const StoredTensor& values) : PlainReader({}, values) {}

  void read(ReadBuffer& buffer, int first_row, int rows, float* codes,
            float* /*scales*/) const override {
    const std::byte* bytes = values().read_rows(buffer, first_row, rows);
    for (int64_t i = 0; i < rows * values().row_width(); ++i)
      codes[i] = static_cast<float>(load<Integer>(bytes, i));
  }
};

class GivenReader final : public TensorReader {
 public:
  GivenReader(std::vector<float> values, int columns)
      : TensorReader({}), values_(std::move(values)), columns_(columns) {}

  void read(ReadBuffer& /*buffer*/, int first_row, int rows, float* codes,
            float* /*scales*/) const override {
    std::copy_n(&values_[first_row * columns_], rows * columns_, codes);
  }

 private:
  std::vector<float> values_;
  int64_t columns_;
};

// Its scales are floats, or E8M0.
class ScaledReader final : public PlainReader {
 public:
  ScaledReader(const Encoding& encoding, const StoredTensor& codes, const StoredTensor& scales,
               int columns)
      : PlainReader(encoding, codes), scales_(scales), columns_(columns) {
    if (scales.dtype() != "F8_E8M0") scale_format_ = float_format(scales);
  }

  void fetch(ReadBuffer& buffer, int first_row, int rows) const override {
    PlainReader::fetch(buffer, first_row, rows);
    scales_.read_rows(buffer, first_row / encoding().block_rows, scale_rows(first_row, rows));
  }

  void read(ReadBuffer& buffer, int first_row, int rows, float* codes,
            float* scales) const override {
    const auto [format, block_rows, block_columns] = encoding();
    const std::vector<float> block_scales = read_scales(buffer, first_row, rows);
    const std::byte* bytes = values().read_rows(buffer, first_row, rows);
    for (int row = 0; row < rows; ++row, codes += columns_, scales += columns_) {
      widen_codes(format, bytes + row * row_bytes(), columns_, codes);
      const float* scale = &block_scales[start_of(first_row, row)];
      for (int column = 0; column < columns_; column += block_columns) {
        std::fill_n(scales + column, std::min(block_columns, columns_ - column), *scale++);
      }
    }
  }

  bool read_panel(ReadBuffer& buffer, int first_row, int first_column, const MatrixLayout& layout,
                  std::byte* panel) const override {
    const int step = layout.columns_per_scale();
    const int block_columns = encoding().block_columns;
    if (step % kBlockColumns != 0 || block_columns % step != 0) return false;
    const std::vector<float> block_scales = read_scales(buffer, first_row, kPanelRows);
    std::array<int64_t, kPanelRows> starts{};
    for (int row = 0; row < kPanelRows; ++row) starts[row] = start_of(first_row, row);
    std::vector<float> scales(int64_t{layout.scales_per_row()} * kPanelRows);
    float* next = scales.data();
    for (int column = first_column; column < first_column + layout.columns; column += step) {
      const float* block = &block_scales[column / block_columns];
      for (const int64_t start : starts) *next++ = block[start];
    }
    const auto repack = layout.format == WeightFormat::kFp8 ? repack_fp8 : repack_int4;
    return repack(layout, panel_rows(buffer, first_row, first_column), scales.data(), panel);
  }

 private:
  int scale_rows(int first_row, int rows) const {
    return (first_row + rows - 1) / encoding().block_rows - first_row / encoding().block_rows + 1;
  }

  // Of a row's scales, among those that read_scales() gives.
  int64_t start_of(int first_row, int row) const {
    return (scale_rows(first_row, row + 1) - 1) * scales_.row_width();
  }

  std::vector<float> read_scales(ReadBuffer& buffer, int first_row, int rows) const {
    const int count = scale_rows(first_row, rows);
    const std::byte* bytes = scales_.read_rows(buffer, first_row / encoding().block_rows, count);
    std::vector<float> scales(count * scales_.row_width());
    if (scale_format_) {
      widen_codes(*scale_format_, bytes, std::ssize(scales), scales.data());
    } else {
      std::transform(bytes, bytes + scales.size(), scales.begin(), from_e8m0);
    }
    if (!std::isfinite(max_magnitude(scales))) scales_.reject("holds NaN or infinity");
    return scales;
  }

  StoredTensor scales_;
  std::optional<WeightFormat> scale_format_;
  int columns_;
};

class Fp4Reader final : public PlainReader {
 public:
  Fp4Reader(const StoredTensor& codes, StoredTensor scales)
      : PlainReader({kFormat, 1, kBlockColumns}, codes), scales_(std::move(scales)) {}

  void fetch(ReadBuffer& buffer, int first_row, int rows) const override {
    PlainReader::fetch(buffer, first_row, rows);
    scales_.read_rows(buffer, first_row, rows);
  }

  void read(ReadBuffer& buffer, int first_row, int rows, float* codes,
            float* scales) const override {
    widen_blocks(kFormat, read_blocks(buffer, first_row, rows), codes, scales);
  }

  bool has_blocks() const override { return true; }

  std::vector<CodedBlock> read_blocks(ReadBuffer& buffer, int first_row, int rows) const override {
    const int64_t in_row = scales_.row_bytes();
    const MatrixLayout layout{kFormat, 1, kPanelRows, static_cast<int>(in_row * kBlockColumns)};
    std::vector<CodedBlock> blocks(rows * in_row);
    std::vector<std::byte> panel(layout.panel_bytes());
    for (int row = 0; row < rows; row += kPanelRows) {
      const int count = std::min(kPanelRows, rows - row);
      const auto padded = [&](const StoredTensor& tensor) {
        std::vector<std::byte> bytes(kPanelRows * tensor.row_bytes());
        std::copy_n(tensor.read_rows(buffer, first_row + row, count), count * tensor.row_bytes(),
                    bytes.data());
        return bytes;
      };
      repack(layout, {padded(values()).data(), row_bytes()}, padded(scales_).data(), panel.data());
      read_coded_blocks(layout, panel.data(), 0, count, &blocks[row * in_row]);
    }
    return blocks;
  }

  bool read_panel(ReadBuffer& buffer, int first_row, int first_column, const MatrixLayout& layout,
                  std::byte* panel) const override {
    repack(layout, panel_rows(buffer, first_row, first_column),
           scales_.read_rows(buffer, first_row, kPanelRows) + first_column / kBlockColumns, panel);
    return true;
  }

 private:
  static constexpr WeightFormat kFormat = WeightFormat::kMxfp4;

  void repack(const MatrixLayout& layout, PlainRows codes, const std::byte* scales,
              std::byte* panel) const {
    if (!repack_fp4(layout, codes, {scales, scales_.row_bytes()}, panel))
      scales_.reject("holds NaN, or a scale that could give an infinite weight");
  }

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

const std::byte* StoredTensor::read_rows(ReadBuffer& buffer, int first, int count) const {
  return buffer.read(file_, entry_.offset + first * row_bytes(), count * row_bytes());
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

std::unique_ptr<TensorReader> read_given(std::vector<float> values, int columns) {
  return std::make_unique<GivenReader>(std::move(values), columns);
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
