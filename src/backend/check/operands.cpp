#include <cmath>

#include "backend/check/cases.h"
#include "core/coded_block.h"
#include "core/random.h"

namespace abyssal::check {
namespace {

constexpr int kGap = 3;

void fill_blocks(const MatrixLayout& layout, uint64_t seed, float limit, std::byte* panel) {
  const IntegerCoding& coding = coding_of(layout.format);
  const int factors = coding.group_bytes == 0 ? 1 : coding.has_minimum ? 64 : 256;
  const float unit = limit / static_cast<float>(factors << coding.bits);
  for (int i = 0; i < kPanelRows * layout.scales_per_row(); ++i) {
    const auto draw = [&](int what, int count) {
      return static_cast<int>(random_bits(seed, i * 64L + what) % count);
    };
    CodedBlock block;
    for (int c = 0; c < kBlockColumns; ++c) block.codes[c] = draw(c, 1 << coding.bits);
    block.factors = {static_cast<int8_t>(draw(32, factors)),
                     static_cast<int8_t>(draw(33, factors))};
    block.scale = to_f16(unit * static_cast<float>(1 + draw(34, 4)));
    block.minimum = to_f16(unit * static_cast<float>(draw(35, 2 << coding.bits)));
    write_block(layout, block, panel, i % kPanelRows, i / kPanelRows);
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

std::unique_ptr<Matrix> Operands::matrix(const MatrixLayout& layout) {
  const WeightFormat format = layout.format;
  const float limit = std::sqrt(3 / static_cast<float>(layout.columns));
  const float most = format == WeightFormat::kQ4 ? 8 : 128;
  std::vector<float> codes(int64_t{layout.padded_columns()} * kPanelRows);
  std::vector<float> scales(int64_t{layout.scales_per_row()} * kPanelRows);
  const std::span used = std::span(codes).first(int64_t{layout.columns} * kPanelRows);
  std::byte* bytes = weights_.emplace_back(layout.bytes()).data();
  for (int panel = 0; panel < layout.panels(); ++panel) {
    if (is_gguf_only(format)) {
      fill_blocks(layout, ++seed_, limit, bytes + panel * layout.panel_bytes());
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
  return backend_.load({layout, bytes});
}

Outcome Operands::outcome(Tensor tensor) {
  return {download(backend_, tensor), static_cast<int>(tensor.head_stride)};
}

}  // namespace abyssal::check
