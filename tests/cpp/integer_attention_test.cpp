// What uniform random operands can't show about attention in integers.
#include <gtest/gtest.h>

#include <cmath>

#include "check/cases.h"
#include "check/scene.h"
#include "core/random.h"
#include "formats/names.h"
#include "load/devices.h"
#include "stand_in/tables.h"

namespace abyssal::check {
namespace {

constexpr int kLatent = 128;
constexpr int kRotary = 64;
constexpr int kWidth = kLatent + kRotary;
constexpr int kHeads = 4;

using Values = std::function<float(int row, int column)>;

// The results of the last rows of one sequence. Expanding leaves the latents as they are.
Outcome attend(const cpu::KernelTable* table, CacheFormat format, bool expanded, Sequence sequence,
               const Values& record, const Values& query) {
  const auto backend = make_backend(table, 1);
  reserve(*backend);
  Operands make(*backend);
  const auto tensor = [&](int first, int rows, int width, const Values& value) {
    std::vector<float> values;
    for (int row = first; row < first + rows; ++row) {
      for (int column = 0; column < width; ++column) values.push_back(value(row, column));
    }
    return make.contiguous(rows, values);
  };
  int written = 0;
  const Scene scene(
      *backend, {RecordSpec::Kind::kLatent, format, 1, kLatent, kRotary}, {sequence},
      [&](KvCache& cache, int rows, bool poison) {
        const Tensor records =
            poison ? make.poisoned(rows, 1, kWidth)
                   : tensor(std::exchange(written, written + rows), rows, kWidth, record);
        backend->write_cache(cache, records.columns(0, kLatent), records.columns(kLatent, kRotary));
      });
  const Tensor heads = tensor(0, sequence.rows, kHeads * kWidth, query).split_heads(kHeads);
  const Queries queries{heads.columns(0, kLatent), heads.columns(kLatent, kRotary), 1};
  const Tensor out = make.poisoned(sequence.rows, kHeads, kLatent);
  if (expanded) {
    const MatrixLayout layout{WeightFormat::kF32, kHeads, kLatent, kLatent};
    std::vector<float> panels(layout.bytes() / sizeof(float));
    for (int row = 0; row < kHeads * kLatent; ++row)
      panels[(row / kPanelRows * kLatent + row % kLatent) * kPanelRows + row % kPanelRows] = 1;
    const auto identity =
        backend->load({layout, reinterpret_cast<const std::byte*>(panels.data())});
    backend->attend_expanded(scene.cache(), {0, 1}, queries, *identity, *identity, out);
  } else {
    backend->attend(scene.cache(), {0, 1}, queries, out);
  }
  // Each block of 32 columns is held to its own size, so that large ones can't hide the others.
  Outcome outcome{std::vector<float>(size_t{1} * sequence.rows * kHeads * kLatent), kBlockColumns};
  for (int i = 0; i < sequence.rows * kHeads; ++i)
    std::copy_n(out.at(i / kHeads, i % kHeads), kLatent, &outcome.values[size_t{1} * i * kLatent]);
  return outcome;
}

float uniform(uint64_t seed, int row, int column) {
  return static_cast<float>(random_bits(seed, row * 4096 + column) % 2001) / 1000 - 1;
}

// The largest distance from the reference, over the kernel tables and both forms of attention.
double worst_error(CacheFormat format, Sequence sequence, const Values& record,
                   const Values& query) {
  const Outcome expected = attend(nullptr, format, false, sequence, record, query);
  double worst = 0;
  for (const cpu::KernelTable* table : cpu::tables_under_test()) {
    for (const bool expanded : {false, true})
      worst = std::max(
          worst, distance(expected, attend(table, format, expanded, sequence, record, query)));
  }
  return worst;
}

class IntegerAttention : public testing::TestWithParam<CacheFormat> {};
INSTANTIATE_TEST_SUITE_P(Caches, IntegerAttention,
                         testing::Values(CacheFormat::kQ8, CacheFormat::kBf16, CacheFormat::kFp8),
                         [](const auto& info) { return std::string(name_of(info.param)); });

// Trained models have a few huge channels, and a first token that draws most of the weight while
// its value is tiny.
TEST_P(IntegerAttention, RoundsFarLessThanAQ8CacheDoes) {
  const Values record = [](int row, int column) {
    if (column == kLatent) return row == 0 ? 12.0F : 0.0F;
    return uniform(1, row, column) * (column % 50 == 7 ? 30.0F : 1.0F) * (row == 0 ? 0.01F : 1.0F);
  };
  const Values query = [](int row, int column) {
    return column % kWidth == kLatent
               ? 1
               : uniform(2, row, column) * (column % kWidth % 50 == 7 ? 0.03F : 0.5F);
  };
  for (const Sequence sequence : {Sequence{1500, 2}, {100, 40}}) {
    const double of_the_cache =
        distance(attend(nullptr, CacheFormat::kF32, false, sequence, record, query),
                 attend(nullptr, CacheFormat::kQ8, false, sequence, record, query));
    EXPECT_LT(worst_error(GetParam(), sequence, record, query), of_the_cache / 10);
  }
}

// The sums are at their fullest when all codes are the largest and a tile's weights are equal.
TEST_P(IntegerAttention, SumsDoNotOverflow) {
  for (const float sign : {1.0F, -1.0F}) {
    const Values record = [&](int row, int) { return row < 70 ? sign : sign * 0.75F; };
    for (const Sequence sequence : {Sequence{0, 8}, {127, 1}})
      EXPECT_LT(worst_error(GetParam(), sequence, record, [](int, int) { return 0.03125F; }), 1e-4);
  }
}

TEST(DecodeAttention, ADraftsNanDoesNotReachTheRowBeforeIt) {
  const Values query = [](int row, int column) { return uniform(4, row, column); };
  const Values record = [&](int row, int column) { return row == 71 ? NAN : query(row, column); };
  for (const cpu::KernelTable* table : cpu::tables_under_test()) {
    for (const CacheFormat format : {CacheFormat::kF32, CacheFormat::kBf16, CacheFormat::kQ8}) {
      const Outcome alone = attend(table, format, false, {70, 1}, record, query);
      EXPECT_EQ(distance(alone, attend(table, format, false, {70, 2}, record, query)), 0);
    }
  }
}

TEST_P(IntegerAttention, ZerosStayZeroAndANanIsNotHidden) {
  const Values random = [](int row, int column) { return uniform(3, row, column); };
  const Values zero = [](int, int) { return 0.0F; };
  const auto spoilt = [&](int bad_row, int bad_column) -> Values {
    return [=](int row, int column) {
      return row == bad_row && column == bad_column ? NAN : random(row, column);
    };
  };
  EXPECT_EQ(worst_error(GetParam(), {70, 2}, zero, zero), 0);
  EXPECT_EQ(worst_error(GetParam(), {70, 2}, spoilt(5, 40), random), 0);  // Every result is NaN.
  EXPECT_LT(worst_error(GetParam(), {70, 2}, random, spoilt(1, kWidth + 3)), 1e-3);  // One is.
}

}  // namespace
}  // namespace abyssal::check
