#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/tiling.h"
#include "backend/cpu/x86/tables.h"
#include "backend/reference/reference_backend.h"
#include "check/cases.h"
#include "core/random.h"
#include "formats/coded_block.h"
#include "load/devices.h"
#include "stand_in/tables.h"

namespace abyssal::check {
namespace {

std::vector<std::unique_ptr<Backend>> backends_under_test(int threads) {
  std::vector<std::unique_ptr<Backend>> backends;
  for (const cpu::KernelTable* table : cpu::tables_under_test()) {
    reserve(*backends.emplace_back(make_backend(table, threads)));
  }
  return backends;
}

auto& product_of(auto& table, WeightFormat format) {
  return table.by_format[static_cast<int>(format)];
}

class Suite : public testing::TestWithParam<size_t> {};

TEST_P(Suite, MatchesTheReference) {
  const auto owned = backends_under_test(2);
  std::vector<Backend*> backends(owned.size());
  std::ranges::transform(owned, backends.begin(),
                         [](const auto& backend) { return backend.get(); });
  if (operations()[GetParam()].common_to_hosts) GTEST_SKIP() << "the golden logits check this one";
  for (const CheckResult& result : run(operations()[GetParam()], backends, 2)) {
    EXPECT_LE(result.error, result.tolerance) << result.kernels;
  }
}

TEST_P(Suite, IgnoresTheThreadCount) {
  const auto one = backends_under_test(1);
  const auto many = backends_under_test(11);
  const Operation operation = operations()[GetParam()];
  for (const Case& problem : operation.cases) {
    for (size_t i = 0; i < one.size(); ++i)
      EXPECT_EQ(distance(problem(*one[i]), problem(*many[i])), 0) << one[i]->capabilities().name;
  }
}

INSTANTIATE_TEST_SUITE_P(Operations, Suite, testing::Range(size_t{0}, operations().size()),
                         [](const auto& info) {
                           std::string name = operations()[info.param].name;
                           std::ranges::replace(name, ' ', '_');
                           return name;
                         });

TEST(Operations, AProductIgnoresItsOtherRows) {
  for (const auto& backend : backends_under_test(1)) {
    for (const FormatTraits& format : kFormats) {
      Operands make(*backend);
      const auto weight = make.matrix({format.format, 1, 70, 1100});
      const Tensor x = make.random(78, 1, 1100);
      const Tensor together = make.poisoned(78, 1, 70);
      const Tensor apart = make.poisoned(78, 1, 70);
      backend->linear(x, *weight, together);
      for (int first = 0, rows = 1; first < 78; first += rows++) {
        backend->linear(x.slice_rows(first, rows), *weight, apart.slice_rows(first, rows));
      }
      EXPECT_EQ(distance(make.outcome(together), make.outcome(apart)), 0)
          << backend->capabilities().name << ' ' << format.name;
    }
  }
}

// Which of the two a back end takes depends on the maker of the processor.
TEST(Operations, AProductIgnoresTheNumberOfStreams) {
  const MatrixLayout layout{WeightFormat::kQ4, 1, 7 * kPanelRows, 64};
  std::vector<std::byte> panels(layout.bytes());
  for (size_t i = 0; i < panels.size(); ++i) panels[i] = static_cast<std::byte>(i * 7 % 59);
  std::vector<float> x(layout.columns);
  const Mapping scratch(cpu::kUnpackBytes);
  std::iota(x.begin(), x.end(), -20.0F);
  for (const cpu::KernelTable* table : cpu::tables_under_test()) {
    cpu::QuantizedBlock blocks[2];
    table->integers->quantize(x.data(), layout.columns, blocks);
    const void* inputs[] = {blocks, blocks, blocks, blocks};
    const auto multiply = [&](int count, bool two_streams) {
      std::vector<float> out(size_t{4} * 128);
      product_of(table->integers->products, WeightFormat::kQ4)(
          {panels.data(), layout.panel_bytes(), layout.panels(), layout.columns, 0, inputs, count,
           out.data(), 128, scratch.data(), two_streams});
      return std::vector(&out[(count - 1) * 128L], &out[(count - 1) * 128L + layout.rows]);
    };
    EXPECT_NE(multiply(1, true)[0], 0);
    for (int count = 1; count <= 4; ++count)
      EXPECT_EQ(multiply(count, false), multiply(1, true)) << table->name;
  }
}

// Blocks with the lowest and the highest levels that their bits can give, and the largest factors.
// Each step of the search redraws a field's worth of bits.
CodedBlock extreme_block(WeightFormat format, int sign, uint64_t seed) {
  const auto size = [&](const CodedBlock& block) {
    const Levels all = levels_of(format, block);
    return sign * std::accumulate(all.levels.begin(), all.levels.end(), 0) +
           std::abs(all.scales[0]) + std::abs(all.scales[1]);
  };
  const ScaleType scale = traits(format).scale;
  CodedBlock best{.scale = scale == ScaleType::kF16   ? to_f16(1)
                           : scale == ScaleType::kF32 ? bits_of(1)
                                                      : 127};
  for (int step = 0; step < 6000; ++step) {
    const uint64_t draw = random_bits(seed, step);
    CodedBlock other = best;
    std::byte* at = &other.bits[draw % 28];
    store(at, 0,
          load<uint64_t>(at) ^ (draw >> 32 & (step % 2 == 0 ? 0x7FF : 1)) << (draw >> 16) % 40);
    if (size(other) >= size(best)) best = other;
  }
  return best;
}

// The 16-bit sums are at their fullest when every weight and every input is at an end of its range.
TEST(Operations, IntegerSumsDoNotOverflow) {
  // Every pattern of signs over four columns.
  std::vector<float> inputs(size_t{16} * kBlockColumns);
  for (size_t i = 0; i < inputs.size(); ++i)
    inputs[i] = (i / kBlockColumns >> i % 4) % 2 == 1 ? -127 : 127;
  const auto backends = backends_under_test(1);
  for (int i = 0; i < 2 * kFormatCount; ++i) {
    const MatrixLayout layout{kFormats[i / 2].format, 1, kPanelRows, kBlockColumns};
    if (!is_integer(layout.format)) continue;
    const CodedBlock block = extreme_block(layout.format, i % 2 * 2 - 1, i);
    const Levels weights = levels_of(layout.format, block);
    std::vector<std::byte> panel(layout.bytes());
    BlockLayout(layout).write(block, panel.data(), 0, 0);
    for (const auto& backend : backends) {
      Operands make(*backend);
      const auto matrix = backend->load({layout, panel.data()});
      const Tensor x = make.contiguous(16, inputs);
      const Tensor out = make.poisoned(17, 1, kPanelRows);
      backend->linear(x, *matrix, out.first_rows(16));
      for (int row = 0; row < 16; ++row) {
        double sum = 0;
        for (int c = 0; c < kBlockColumns; ++c) sum += double{weights.value(c)} * x.at(row)[c];
        backend->linear(x.slice_rows(row, 1), *matrix, out.slice_rows(16, 1));
        EXPECT_FLOAT_EQ(*out.at(row), sum)
            << backend->capabilities().name << ' ' << kFormats[i / 2].name;
        EXPECT_EQ(*out.at(16), *out.at(row))
            << backend->capabilities().name << ' ' << kFormats[i / 2].name;
      }
    }
  }
}

TEST(Operations, KernelsThatFailAtStartUpArePassedOver) {
  const std::vector<const cpu::KernelTable*> tables = cpu::tables_under_test();
  for (const cpu::KernelTable* table : tables) {
    // Nothing loses precision unasked, or risks losing time.
    const bool on_request = table->rounds_to_bf16() || table->trust == cpu::Trust::kUntimed;
    EXPECT_EQ(best_sound({{tables[0], table}}), on_request ? tables[0] : table) << table->name;
    const auto choice_beside = [&](const auto& spoil) {
      cpu::IntegerKernels integers = *table->integers;
      cpu::FloatKernels floats = *table->floats;
      spoil(integers, floats);
      const cpu::KernelTable faulty{"faulty", &integers, &floats};
      return best_sound({{tables[0], &faulty}});
    };
    EXPECT_EQ(choice_beside([](auto& integers, auto&) {
                product_of(integers.products, WeightFormat::kQ8) =
                    product_of(integers.products, WeightFormat::kQ4);
              }),
              tables[0]);
    EXPECT_EQ(choice_beside([](auto&, auto& floats) {
                floats.attend = [](const cpu::QueryBlock&, const cpu::KeyTile&) {};
              }),
              tables[0]);
    if (table->integers->attend != nullptr) {
      EXPECT_EQ(choice_beside([](auto& integers, auto&) {
                  integers.attend = [](const cpu::QueryBlock&, const cpu::IntegerTile&) {};
                }),
                tables[0]);
      EXPECT_EQ(choice_beside([](auto& integers, auto&) {
                  integers.round_key = [](const float*, int, int, cpu::TileSlice*) {};
                }),
                tables[0]);
    }
    const cpu::SpecialProducts wrong_tiles{
        .least_inputs = 16,
        .products = cpu::products_of(
            {{WeightFormat::kQ8, product_of(table->integers->products, WeightFormat::kQ4)}})};
    const cpu::KernelTable wrong_unit{"faulty", table->integers, table->floats,
                                      cpu::Trust::kEmulatedOnly, &wrong_tiles};
    EXPECT_EQ(best_sound({{tables[0], &wrong_unit}}), tables[0]);
    EXPECT_EQ(choice_beside([](auto&, auto& floats) {
                floats.rms_norm = [](const float*, const float*, int, float, float*) {};
              }),
              tables[0]);
  }
}

#ifdef __x86_64__
TEST(Operations, AmxRunsOnlyWhenAskedFor) {
  // These kernels are sound and run here, so only AMX's trust can rule them out.
  cpu::KernelTable amx = *cpu::tables_under_test().at(0);
  amx.trust = cpu::kAmxTable.trust;
  EXPECT_EQ(best_sound({{&amx}}), nullptr);
}
#endif

TEST(Operations, V3sProductsHaveATileForEachOf128Threads) {
  for (const int outputs : {2112, 7168, 18432, 24576, 129280}) {
    for (const int inputs : {1, 4, 16, 64, 512}) {
      const cpu::Tiling tiling(inputs, outputs / kPanelRows, cpu::tasks_for(inputs, 0, 128), 128);
      EXPECT_GE(tiling.tiles(), 128) << inputs << " by " << outputs;
    }
  }
}

TEST(Operations, TheSuiteSeesAFault) {
  const Outcome expected{{3, 4, NAN}, 3};
  EXPECT_EQ(distance(expected, expected), 0);
  EXPECT_DOUBLE_EQ(distance(expected, {{3, 5, NAN}, 3}), 0.2);
  EXPECT_EQ(distance(expected, {{3, 4, 0}, 3}), INFINITY);
  EXPECT_EQ(distance(expected, {{NAN, 4, NAN}, 3}), INFINITY);
  EXPECT_EQ(distance({{INFINITY, 4}, 2}, {{3, 4}, 2}), INFINITY);
  EXPECT_EQ(distance({{INFINITY, 4}, 2}, {{INFINITY, 5}, 2}), 0.25);
}

}  // namespace
}  // namespace abyssal::check
