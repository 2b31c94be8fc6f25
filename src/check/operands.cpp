#include <cmath>

#include "check/cases.h"
#include "core/random.h"
#include "formats/coded_block.h"

namespace abyssal::check {
namespace {

constexpr int kGap = 3;

// Every bit is random but for the scales, which keep weights below `limit`.
void fill_blocks(const MatrixLayout& layout, uint64_t seed, float limit, std::byte* panel) {
  const FormatTraits& format = traits(layout.format);
  const BlockLayout blocks(layout);
  const float unit = limit / static_cast<float>(4 * format.largest_level() << format.factors.bits);
  for (int i = 0; i < kPanelRows * layout.scales_per_row(); ++i) {
    const auto draw = [&](int what) { return random_bits(seed, i * 8L + what); };
    CodedBlock block;
    for (int part = 0; part < 5; ++part) store(block.bits.data(), part, draw(part));
    const float scale = unit / format.unit * static_cast<float>(1 + draw(5) % 4);
    block.scale = format.scale == ScaleType::kF16   ? to_f16(scale)
                  : format.scale == ScaleType::kF32 ? bits_of(scale)
                                                    : bits_of(scale) >> 23;
    block.minimum = to_f16(unit * static_cast<float>(draw(6) % (2 << format.bits)));
    blocks.write(block, panel, i % kPanelRows, i / kPanelRows);
  }
}

void fill_columns(const MatrixLayout& layout, uint64_t seed, float limit, std::byte* panel) {
  for (int64_t c = 0; c < layout.columns; ++c, panel += kQ8tScaleBytes + kPanelRows) {
    float numbers[2];
    fill_random(random_bits(seed, 3 * c), limit, numbers, 2);
    store(panel, 0, std::array{numbers[0] / 128, numbers[1]});
    store(panel + kQ8tScaleBytes, 0,
          std::array{random_bits(seed, 3 * c + 1), random_bits(seed, 3 * c + 2)});
  }
}

}  // namespace

Tensor Operands::contiguous(int rows, const std::vector<float>& values) {
  const Tensor tensor = floats_.emplace_back(backend_, rows, values.size() / rows).view();
  upload(backend_, values, tensor);
  return tensor;
}

IndexTensor Operands::indices(int rows, const std::vector<int32_t>& values) {
  const IndexTensor tensor = integers_.emplace_back(backend_, rows, values.size() / rows).view();
  upload(backend_, values, tensor);
  return tensor;
}

Tensor Operands::strided(int rows, int heads, int width, std::optional<float> limit) {
  const int64_t stride = width + kGap;
  std::vector<float> values(stride * rows * heads, NAN);
  for (int i = 0; limit && i < rows * heads; ++i)
    fill_random(++seed_, *limit, &values[i * stride], width);
  return contiguous(rows, values).split_heads(heads).columns(0, width);
}

Tensor Operands::random(int rows, int heads, int width, float limit) {
  return strided(rows, heads, width, limit);
}

Tensor Operands::poisoned(int rows, int heads, int width) {
  return strided(rows, heads, width, {});
}

std::unique_ptr<Matrix> Operands::matrix(const MatrixLayout& layout, bool for_cpu) {
  const WeightFormat format = layout.format;
  const float limit = std::sqrt(3 / static_cast<float>(layout.columns));
  const float most = format == WeightFormat::kQ4 ? 8 : 128;
  std::vector<float> codes(int64_t{layout.padded_columns()} * kPanelRows);
  std::vector<float> scales(int64_t{layout.scales_per_row()} * kPanelRows);
  const std::span used = std::span(codes).first(int64_t{layout.columns} * kPanelRows);
  std::byte* bytes = weights_.emplace_back(layout.bytes()).data();
  for (int panel = 0; panel < layout.panels(); ++panel) {
    if (!is_rounded_to(format)) {
      (is_integer(format) ? fill_blocks : fill_columns)(layout, ++seed_, limit,
                                                        bytes + panel * layout.panel_bytes());
      continue;
    }
    fill_random(++seed_, has_scales(format) ? most : limit, used.data(), std::ssize(used));
    fill_random(++seed_, 2 * limit / most, scales.data(), std::ssize(scales));
    for (float& code : used) {
      if (is_integer(format)) code = std::floor(code);
      if (format == WeightFormat::kFp8)
        code = std::copysign(from_fp8(static_cast<int>(std::abs(code)) % 127), code);
    }
    pack_panel(layout, codes.data(), scales.data(), bytes + panel * layout.panel_bytes());
  }
  return for_cpu ? backend_.load_for_cpu({layout, bytes}) : backend_.load({layout, bytes});
}

Outcome Operands::outcome(Tensor tensor) {
  return {download(backend_, tensor), static_cast<int>(tensor.head_stride)};
}

}  // namespace abyssal::check
