#include "model/decoder.h"

#include <numeric>

#include "allocation_counter.h"
#include "check/suite.h"
#include "checkpoint/random_source.h"
#include "load/devices.h"
#include "model/weight_table.h"
#include "stand_in/tables.h"
#include "support.h"

namespace abyssal {
namespace {

constexpr Capacity kCapacity{128, 8, 8};

class TinyModel {
 public:
  explicit TinyModel(WeightFormat format, const char* changes)
      : config_(parse_config(with_changes(kTinyConfig, changes), "tiny")),
        weights_(plan_weights(weight_table(config_), source_, format), source_) {
    std::iota(pages_.begin(), pages_.end(), 0);
    for (size_t i = 0; i < tokens_.size(); ++i)
      tokens_[i] = static_cast<Token>(i * i % config_.vocab_size);
  }

  Decoder decoder(const Placement& placement, CacheFormat cache = CacheFormat::kF32,
                  const Capacity& capacity = kCapacity) const {
    return {config_, weights_, placement, cache, capacity};
  }

  // Positions [begin, end) of one of two sequences, with logits for the last `outputs` of them.
  void append(Batch& batch, int sequence, int begin, int end, int outputs) const {
    const std::span pages = std::span(pages_).subspan(sequence * 4L, 4);
    batch.append(std::span(tokens_).subspan(sequence + begin, end - begin), begin, pages, pages);
    for (int row = batch.rows() - outputs; row < batch.rows(); ++row)
      batch.output_rows.push_back(row);
  }

  check::Outcome run(Backend& backend, Decoder& decoder, const Batch& batch) const {
    decoder.prepare(batch);
    return {download(backend, decoder.logits(decoder.forward())), config_.vocab_size};
  }

  check::Outcome run(Backend& backend, Decoder& decoder, int begin, int end, int outputs) const {
    Batch batch;
    append(batch, 0, begin, end, outputs);
    return run(backend, decoder, batch);
  }

 private:
  ModelConfig config_;
  RandomSource source_{config_.storage, config_.layers()};
  WeightStore weights_;
  std::vector<Token> tokens_ = std::vector<Token>(256);
  std::vector<PageId> pages_ = std::vector<PageId>(kCapacity.pages);
};

class Decoders : public testing::TestWithParam<const char*> {};

TEST_P(Decoders, EveryTableGivesTheReferencesLogits) {
  const TinyModel model(WeightFormat::kF32, GetParam());
  const auto reference = make_backend(nullptr, 1);
  Decoder plain = model.decoder({*reference});
  const check::Outcome expected = model.run(*reference, plain, 0, 100, 20);
  for (const cpu::KernelTable* table : cpu::tables_under_test()) {
    const auto backend = make_backend(table, 2);
    Decoder decoder = model.decoder({*backend});
    model.run(*backend, decoder, 0, 80, 1);
    EXPECT_LT(check::distance(expected, model.run(*backend, decoder, 80, 100, 20)), 1e-5)
        << table->name;
  }
}

TEST_P(Decoders, ALongBatchGivesTheBitsOfItsChunks) {
  const TinyModel model(WeightFormat::kQ4, GetParam());
  const auto backend = make_backend(Settings());
  Decoder decoder = model.decoder({*backend}, CacheFormat::kF32,
                                  {.rows = 16, .pages = 8, .sliding_pages = 8, .expert_rows = 240});
  Batch whole;
  check::Outcome expected;
  for (int begin = 0; begin < 240; begin += 16) {
    expected = model.run(*backend, decoder, begin, begin + 16, 1);
    model.append(whole, 0, begin, begin + 16, begin == 224 ? 1 : 0);
  }
  EXPECT_EQ(model.run(*backend, decoder, whole).values, expected.values);
}

TEST_P(Decoders, DecodeRowsIgnoreEachOtherAndTheirBatchMates) {
  for (const WeightFormat format : {WeightFormat::kQ4, WeightFormat::kFp8}) {
    const TinyModel model(format, GetParam());
    for (const cpu::KernelTable* table : cpu::tables_under_test()) {
      const auto backend = make_backend(table, 2);
      Decoder decoder = model.decoder({*backend}, CacheFormat::kQ8);
      model.run(*backend, decoder, 0, 126, 1);
      std::vector<float> one_by_one;
      for (int position = 126; position < 130; ++position) {
        const check::Outcome row = model.run(*backend, decoder, position, position + 1, 1);
        one_by_one.insert(one_by_one.end(), row.values.begin(), row.values.end());
      }
      Batch crowded;
      model.append(crowded, 1, 0, 90, 0);
      model.append(crowded, 0, 126, 130, 4);
      EXPECT_EQ(model.run(*backend, decoder, crowded).values, one_by_one) << table->name;
    }
  }
}

TEST_P(Decoders, ForwardNeverAllocates) {
  const TinyModel model(WeightFormat::kQ4, GetParam());
  for (const cpu::KernelTable* table : cpu::supported_tables()) {
    const auto backend = make_backend(table, 2);
    const int64_t at_start = allocation_count();
    Decoder decoder = model.decoder({*backend});
    ASSERT_GT(allocation_count(), at_start);
    Batch batch;
    model.append(batch, 0, 0, 3, 3);
    model.append(batch, 1, 0, 100, 1);
    decoder.prepare(batch);
    decoder.forward();  // Starts the threads.
    batch.segments[1].cached = 100;
    decoder.prepare(batch);
    const int64_t before = allocation_count();
    decoder.logits(decoder.forward());
    EXPECT_EQ(allocation_count(), before);
  }
}

INSTANTIATE_TEST_SUITE_P(Family, Decoders, testing::Values("{}", kTinyV4Changes),
                         [](const auto& test) { return test.index == 0 ? "v32" : "v4"; });

}  // namespace
}  // namespace abyssal
