// What the operators do with values that they can't look at. tests/python/with_torch has the rest.
#include "core/random.h"
#include "support.h"
#include "twin.h"

namespace abyssal::bench {
namespace {

using enum ops::DType;

class GpuOperators : public testing::Test {
 protected:
  GpuOperators() { gpu_.use({stream_.handle()}); }
  ~GpuOperators() override { stream_.synchronize(); }

  Twin ints(const std::vector<int64_t>& shape, const std::vector<int32_t>& values) const {
    return {stream_, kInt32, shape, values};
  }

  Twin bf16(const std::vector<int64_t>& shape) const {
    std::vector<uint16_t> codes(1009);
    for (int i = 0; uint16_t & code : codes)
      code = to_bf16(std::sin(static_cast<float>(i++ * 7)) / 2);
    return {stream_, kBFloat16, shape, codes};
  }

  cuda::Card device_{0};
  cuda::Stream stream_{device_};
  ops::Operators gpu_{on_gpu()};
  ops::Operators cpu_;
};

TEST_F(GpuOperators, LengthsAreClampedAndStrayPagesAreHoles) {
  const Twin q = bf16({3, 1, 4, 576});
  const Twin cache = bf16({2, 64, 1, 576});
  const auto decode = [&](bool gpu, const Twin& table, const Twin& lengths) {
    return (gpu ? gpu_ : cpu_)
        .flash_mla_with_kvcache(q.on(gpu), cache.on(gpu), table.on(gpu), lengths.on(gpu), 512)
        .out;
  };
  const Twin stray = ints({3, 2}, {1, 0, 0, 1, 1, INT32_MAX});
  const Twin wild = ints({3}, {INT32_MAX, INT32_MIN, 100});
  EXPECT_LT(dissimilarity(stream_, decode(false, ints({3, 2}, {1, 0}), ints({3}, {128, 0, 64})),
                          decode(true, stray, wild)),
            5e-6);
}

// Under a sanitizer, this fails on any stray read or write.
TEST_F(GpuOperators, NoValueLeadsTheIndexerAstray) {
  const Twin query = bf16({7, 3, 32});
  const Twin weights = bf16({7, 3});
  const Twin paged = bf16({2, 16, 1, 32});
  const Twin packed = bf16({40, 1, 32});
  const std::vector<int32_t> values = {INT32_MIN, -1, 0, 1, 3, 7, 33, INT32_MAX};
  for (size_t seed = 0; seed < 40; ++seed) {
    const auto draw = [&](size_t salt) {
      std::vector<int32_t> drawn(6);
      for (size_t i = 0; i < drawn.size(); ++i)
        drawn[i] = values[random_bits(seed, 6 * salt + i) % values.size()];
      return drawn;
    };
    const Twin query_totals = ints({3}, draw(0));
    const Twin key_lengths = ints({3}, draw(1));
    const Twin table = ints({3, 2}, draw(2));
    const bool pages = seed % 2 == 0;
    const ops::IndexerResult result =
        gpu_.lightning_indexer(query.on(true), (pages ? paged : packed).on(true), weights.on(true),
                               {query_totals.on(true), key_lengths.on(true),
                                pages ? std::optional(table.on(true)) : std::nullopt, "TND",
                                pages ? "PA_BSND" : "TND", 5, 3, true});
    std::vector<int32_t> positions(35);
    stream_.copy(positions.data(), result.indices.data, 4 * std::ssize(positions));
    stream_.synchronize();
    EXPECT_GE(std::ranges::min(positions), -1);
    EXPECT_LT(std::ranges::max(positions), 40);
  }
}

TEST_F(GpuOperators, ALayoutThatTheKernelsCannotReadIsNamed) {
  const Twin q = bf16({2, 4, 576});
  const Twin kv = bf16({9, 1, 580});
  const Twin indices = ints({2, 1, 1}, {0});
  ops::Array records = kv.on(true);
  records.shape.back() = 576;
  EXPECT_TRUE(fails_with("strides of kv must be multiples of 16", [&] {
    gpu_.flash_mla_sparse_fwd(q.on(true), records, indices.on(true), 1);
  }));
  records.strides.clear();
  ops::Array queries = q.on(true);
  queries.shape[1] = 2;
  EXPECT_TRUE(fails_with("q must be contiguous", [&] {
    gpu_.flash_mla_sparse_fwd(queries, records, indices.on(true), 1);
  }));
  EXPECT_TRUE(fails_with("device is cuda", [&] { cpu_.use({}); }));
}

}  // namespace
}  // namespace abyssal::bench
