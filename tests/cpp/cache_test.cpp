#include <gtest/gtest.h>

#include <cmath>

#include "backend/host/host_index_cache.h"
#include "backend/host/record_layout.h"
#include "check/cases.h"
#include "core/random.h"
#include "load/devices.h"

namespace abyssal {
namespace {

using enum CacheFormat;

RecordSpec latent_spec(CacheFormat format) {
  return {RecordSpec::Kind::kLatent, format, 1, 512, 64};
}

TEST(Cache, Fp8RecordIsDeepSeeksRow) {
  const RecordLayout layout(latent_spec(kFp8));
  ASSERT_EQ(layout.bytes, 656);
  std::vector<float> values(576, 1);
  values[128] = -896;
  std::vector<std::byte> record(656);
  layout.encode(values.data(), record.data());
  EXPECT_EQ(load<uint8_t>(record.data(), 128), 0xFE);
  EXPECT_EQ(load<float>(&record[512], 1), 2);
  EXPECT_EQ(load<uint16_t>(&record[528], 63), 0x3F80);
}

TEST(Cache, RoundsByAtMostHalfAStep) {
  std::vector<float> values(576);
  fill_random(1, 1, values.data(), 576);
  for (const auto& [format, half_step] :
       {std::pair{kF32, 0.0}, {kBf16, 0x1p-9}, {kFp8, 16 / 448.0}, {kQ8, 0.5 / 127}}) {
    const RecordLayout layout(latent_spec(format));
    std::vector<std::byte> record(layout.bytes);
    std::vector<float> decoded(576);
    layout.encode(values.data(), record.data());
    layout.decode(record.data(), decoded.data());
    for (int i = 0; i < 576; ++i) ASSERT_NEAR(decoded[i], values[i], half_step);
  }
}

TEST(Cache, IndexKeysSurviveTheirFormat) {
  std::vector<float> key(128);
  fill_random(1, 1, key.data(), 128);
  const std::vector<PageId> pages = {1, 0};
  const Segment segment{0, 1, 85, pages};
  for (const auto& [format, half_step] :
       {std::pair{kF32, 0.0}, {kFp8, 16 / 448.0}, {kQ8, 0.501 / 127}}) {
    const HostIndexCache cache({RecordSpec::Kind::kIndexKey, format, 1, 128, 0}, 2);
    std::vector<float> decoded(128);
    cache.write(segment, 85, key.data(), decoded.data());
    cache.tile(segment.pages, 64, 22, nullptr).unpack_row(0, 21, decoded.data());
    for (int i = 0; i < 128; ++i) ASSERT_NEAR(decoded[i], key[i], half_step);
  }
}

TEST(Cache, HadamardIsSylvestersMatrix) {
  const std::unique_ptr<Backend> backend = make_backend(Settings());
  check::Operands make(*backend);
  std::vector<float> identity(256);
  for (size_t i = 0; i < 16; ++i) identity[17 * i] = 1;
  const Tensor x = make.contiguous(16, identity);
  backend->hadamard(x);
  for (unsigned i = 0; i < 256; ++i)
    EXPECT_EQ(x.data[i], std::popcount(i / 16 & i % 16) % 2 == 0 ? 0.25 : -0.25);
}

TEST(Cache, OffsetsPassFourGibibytes) {
  constexpr int kPages = 40000;  // 5.9 GB of address space, of which two pages are touched.
  const auto attend = [](const std::vector<PageId>& pages) {
    const std::unique_ptr<Backend> backend = make_backend(Settings());
    check::reserve(*backend);
    check::Operands make(*backend);
    const auto cache = backend->make_cache(latent_spec(kF32), kPages);
    Batch batch;
    batch.append(std::vector<Token>(100), 0, pages);
    backend->prepare(batch);
    backend->write_cache(*cache, make.random(100, 1, 512), make.random(100, 1, 64));
    const Queries queries{make.random(100, 2, 512), make.random(100, 2, 64)};
    backend->attend(*cache, {0, 1}, queries, queries.first);
    return make.outcome(queries.first);
  };
  EXPECT_EQ(check::distance(attend({0, 1}), attend({kPages - 1, kPages / 2})), 0);
}

}  // namespace
}  // namespace abyssal
