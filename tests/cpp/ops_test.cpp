// The operators through their C++ API, on buffers of the exact size, for the sanitizers to watch.
// tests/python/with_torch holds them to the published tolerances.
#include <cmath>
#include <deque>

#include "abyssal/ops.h"
#include "core/numbers.h"
#include "support.h"

namespace abyssal::ops {
namespace {

using enum DType;

class Ops : public testing::Test {
 protected:
  template <typename T>
  Array array(DType dtype, std::vector<int64_t> shape, const std::vector<T>& values) {
    const std::span bytes = std::as_bytes(std::span(values));
    return {buffers_.emplace_back(bytes.begin(), bytes.end()).data(), dtype, std::move(shape)};
  }

  Array integers(std::vector<int64_t> shape, const std::vector<int32_t>& values) {
    return array(kInt32, std::move(shape), values);
  }

  // Row i of the last axis holds rows[i] throughout.
  Array rows_of(DType dtype, std::vector<int64_t> shape, const std::vector<float>& rows) {
    std::vector<uint16_t> wide;
    std::vector<uint8_t> narrow;
    for (const float value : rows) {
      wide.insert(wide.end(), shape.back(), to_bf16(value));
      narrow.insert(narrow.end(), shape.back(), to_fp8(value));
    }
    return dtype == kBFloat16 ? array(dtype, shape, wide) : array(dtype, shape, narrow);
  }

  template <typename T>
  static std::vector<T> read(const Array& result, int row, int count) {
    const T* first = static_cast<const T*>(result.data) + row * result.strides[0];
    return {first, first + count};
  }

  Operators operators;

 private:
  std::deque<std::vector<std::byte>> buffers_;
};

TEST_F(Ops, EqualScoresAverageTheVisibleValues) {
  DecodeOptions options;
  options.causal = true;
  const auto [out, lse] = operators.flash_mla_with_kvcache(
      rows_of(kBFloat16, {2, 2, 1, 576}, {0, 0, 0, 0}),
      rows_of(kBFloat16, {2, 2, 1, 576}, {6, NAN, 1, 2}), integers({2, 2}, {1, 0, 0, -1}),
      integers({2}, {3, 1}), 512, get_mla_metadata(), options);
  EXPECT_EQ(from_bf16(read<uint16_t>(out, 0, 512).back()), 1.5);
  EXPECT_EQ(from_bf16(read<uint16_t>(out, 0, 1024).back()), 3);
  EXPECT_EQ(from_bf16(read<uint16_t>(out, 1, 512).back()), 0);
  EXPECT_FLOAT_EQ(read<float>(lse, 0, 2)[1], std::log(3.0F));
  EXPECT_EQ(read<float>(lse, 1, 2), (std::vector<float>{INFINITY, 0}));
}

TEST_F(Ops, SparseAttentionSkipsHoles) {
  const SparseResult result = operators.flash_mla_sparse_fwd(
      rows_of(kBFloat16, {1, 1, 512}, {1}), rows_of(kBFloat16, {3, 1, 512}, {1, NAN, 2}),
      integers({1, 1, 4}, {-1, 2, 3, 0}), 1.0F / 512);
  EXPECT_EQ(read<float>(result.max_logits, 0, 1)[0], 2);
  EXPECT_FLOAT_EQ(read<float>(result.lse, 0, 1)[0], std::log(std::exp(1.0F) + std::exp(2.0F)));
}

TEST_F(Ops, V4sTwoCachesAndItsSinkShareOneSoftmax) {
  // One page, whose codes are all 1 and whose BF16 values are 0.
  const auto cache = [&](const std::vector<uint8_t>& scales) {
    std::vector<uint8_t> page;
    for (size_t token = 0; token < scales.size(); ++token) {
      page.insert(page.end(), 448, to_fp8(1));
      page.insert(page.end(), 128, 0);
    }
    for (const uint8_t scale : scales) page.insert(page.end(), 8, scale);
    return array(kUInt8, {1, std::ssize(scales), 1, 584}, page);
  };
  const auto [out, lse] = operators.flash_mla_with_kvcache(
      rows_of(kBFloat16, {1, 1, 1, 512}, {0}), cache({0xFF, 128}), {}, {}, 512, {},
      {.is_fp8_kvcache = true,
       .indices = integers({1, 1, 2}, {-1, 1}),
       .attn_sink = array<float>(kFloat32, {1}, {std::log(2.0F)}),
       .extra_k_cache = cache({0xFF, 0xFF, 130}),
       .extra_indices_in_kvcache = integers({1, 1, 2}, {2, 0}),
       .extra_topk_length = integers({1}, {1})});
  EXPECT_EQ(from_bf16(read<uint16_t>(out, 0, 448).back()), (2 + 8) / 4.0);
  EXPECT_EQ(from_bf16(read<uint16_t>(out, 0, 449).back()), 0);
  EXPECT_FLOAT_EQ(read<float>(lse, 0, 1)[0], std::log(2.0F));
}

TEST_F(Ops, LogitsAreWeightedRectifiedProducts) {
  const Array logits = operators.fp8_mqa_logits(
      rows_of(kFloat8E4M3, {1, 2, 32}, {1, -1}),
      {rows_of(kFloat8E4M3, {3, 32}, {1, 2, -1}), array<float>(kFloat32, {3}, {1, 0.5, 2})},
      array<float>(kFloat32, {1, 2}, {3, -1}), integers({1}, {1}), integers({1}, {3}));
  EXPECT_EQ(read<float>(logits, 0, 3), (std::vector<float>{-INFINITY, 96, -64}));
}

TEST_F(Ops, APageHoldsItsKeysAndThenItsScales) {
  std::vector<uint8_t> page(72, to_fp8(1));
  store(reinterpret_cast<std::byte*>(&page[64]), 0, std::array{2.0F, 3.0F});
  const auto score = [&](int page_number) {
    return operators.fp8_paged_mqa_logits(
        rows_of(kFloat8E4M3, {1, 2, 1, 32}, {1, 2}), array(kUInt8, {1, 2, 1, 36}, page),
        array<float>(kFloat32, {2, 1}, {1, 1}), integers({1}, {2}), integers({1, 1}, {page_number}),
        get_paged_mqa_logits_metadata(integers({1}, {2}), 2, 1), 2, true);
  };
  EXPECT_EQ(read<float>(score(0), 0, 2), (std::vector<float>{64, -INFINITY}));
  EXPECT_EQ(read<float>(score(0), 1, 2), (std::vector<float>{128, 192}));
  EXPECT_TRUE(fails_with("block_table[0, 0] is 1", [&] { score(1); }));
}

TEST_F(Ops, TheIndexerGivesTheBestFirstAndPads) {
  IndexerOptions options;
  options.sparse_count = 4;
  const IndexerResult result = operators.lightning_indexer(
      rows_of(kBFloat16, {1, 2, 1, 32}, {1, 1}), rows_of(kBFloat16, {1, 4, 1, 32}, {1, 3, 1, 5}),
      rows_of(kBFloat16, {1, 2, 1}, {1, 1}), options);
  EXPECT_EQ(read<int32_t>(result.indices, 0, 8), (std::vector{1, 0, 2, -1, 3, 1, 0, 2}));
}

}  // namespace
}  // namespace abyssal::ops
