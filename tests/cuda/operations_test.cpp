#include <gtest/gtest.h>

#include <numeric>

#include "backend/cuda/gpu.h"
#include "backend/cuda/kernels/indexer.h"
#include "backend/reference/reference_backend.h"
#include "check/cases.h"
#include "core/random.h"
#ifdef ABYSSAL_STAND_IN
#include "machine.h"
#endif

namespace abyssal::check {
namespace {

class Suite : public testing::TestWithParam<size_t> {};

// Two cases of dense attention share many keys and rows out among blocks, which no format of cache
// changes. They would be half of the stand-in's time, so there only BF16 and float32 take them.
Operation for_this_gpu(Operation operation) {
#ifdef ABYSSAL_STAND_IN
  for (const char* name : {"attend f16", "attend fp8", "attend q8"}) {
    if (!operation.name.starts_with(name)) continue;
    for (const int index : {4, 2}) operation.cases.erase(operation.cases.begin() + index);
  }
#endif
  return operation;
}

// Only the stand-in can tell.
void expect_only_kernels_of_the_self_check(const std::function<void()>& work) {
#ifdef ABYSSAL_STAND_IN
  static const std::set<const void*> checked = [] {
    stand_in::counts = {};
    EXPECT_EQ(fails_quick_cases(*cuda::make_backend(0)), std::nullopt);
    return stand_in::counts.kernels;
  }();
  stand_in::counts.kernels = checked;
  work();
  EXPECT_EQ(stand_in::counts.kernels.size(), checked.size()) << "the self-check misses a kernel";
#else
  work();
#endif
}

TEST_P(Suite, MatchesTheReference) {
  const auto backend = cuda::make_backend(0);
  reserve(*backend);
  if (!operations()[GetParam()].applies_to(*backend)) GTEST_SKIP() << "refused at load";
  expect_only_kernels_of_the_self_check([&] {
    const CheckResult result =
        run(for_this_gpu(operations()[GetParam()]), {backend.get()}, 1).at(0);
    EXPECT_LE(result.error, result.tolerance);
  });
}

INSTANTIATE_TEST_SUITE_P(Operations, Suite, testing::Range(size_t{0}, operations().size()),
                         [](const auto& info) {
                           std::string name = operations()[info.param].name;
                           std::ranges::replace(name, ' ', '_');
                           return name;
                         });

// One of the suite's cases, on a back end with other limits.
void expect_right(const std::string& name, size_t index, const Limits& limits) {
  const std::vector<Operation> all = operations();
  const Operation& operation = *std::ranges::find(all, name, &Operation::name);
  const auto backend = cuda::make_backend(0);
  backend->reserve(limits);
  ReferenceBackend reference(1, backend->capabilities().rounding);
  reserve(reference);
  const Case& problem = operation.cases.at(index);
  EXPECT_LE(distance(problem(reference), problem(*backend)), operation.tolerance_for(*backend));
}

TEST(GpuKernels, ExpansionTakesAFewHeadsAndKeysAtATime) {
  // Room for one head of the 220 keys, and then for 64 of the 701 keys.
  expect_right("attend_expanded bf16", 2,
               {.rows = 64, .context = 12, .record_width = 128, .expanded_width = 320});
  expect_right("attend_expanded fp8", 3,
               {.rows = 89, .context = 64, .record_width = 64, .expanded_width = 64});
}

#ifdef ABYSSAL_STAND_IN
// Only so small a card has too little scratch for these 107 rows.
TEST(GpuKernels, SelectionTakesAsManyRowsAtATimeAsItsScratchHolds) {
  const auto launches_with = [](const Limits& limits) {
    stand_in::card.processors = 1;
    stand_in::counts = {};
    expect_right("select fp8", 1, limits);
    stand_in::card = {};
    return stand_in::counts.launches;
  };
  const int64_t at_once = launches_with({.rows = 128, .context = 2048, .indexed = true});
  EXPECT_EQ(launches_with({.rows = 128, .context = 1 << 22, .indexed = true}), at_once);
  EXPECT_GT(launches_with({.rows = 128, .context = 2048}), at_once);
}
#endif

TEST(GpuKernels, EmbeddingsOfEveryTypeHaveTheHostsBits) {
  ReferenceBackend reference(1);
  const auto gpu = cuda::make_backend(0);
  for (const FormatTraits& each : kFormats) {
    const auto embed = [&](Backend& backend) {
      Operands make(backend);
      const auto table = make.matrix({each.format, 1, 20, 300, each.is_integer() ? 256 : 128});
      const Tensor out = make.poisoned(3, 1, 300);
      backend.embed(*table, make.indices(3, {19, -1, 6}), out);
      return make.outcome(out);
    };
    EXPECT_EQ(distance(embed(reference), embed(*gpu)), 0) << each.name;
  }
}

// One panel can't fill a card, so blocks share its columns, and the last has fewer.
TEST(GpuKernels, ShortMatricesAreSplitByColumns) {
  using enum WeightFormat;
  const auto gpu = cuda::make_backend(0);
  ReferenceBackend reference(1, gpu->capabilities().rounding);
  reserve(*gpu);
  for (const WeightFormat format : {kF32, kF16, kBf16, kFp8, kQ8, kIq2K, kIq4Ks}) {
    for (const int rows : {1, 11}) {
      const auto multiply = [&](Backend& backend) {
        Operands make(backend);
        const auto weight = make.matrix({format, 1, 13, 3300, format == kFp8 ? 32 : 256});
        const Tensor out = make.poisoned(rows, 1, 13);
        backend.linear(make.random(rows, 1, 3300), *weight, out);
        return make.outcome(out);
      };
      EXPECT_LE(distance(multiply(reference), multiply(*gpu)), kRounding) << traits(format).name;
    }
  }
}

std::vector<int32_t> top_k(const std::vector<float>& scores, int wanted) {
  const cuda::Card device(0);
  const cuda::Stream stream(device);
  const auto count = static_cast<int>(scores.size());
  const cuda::Memory memory = cuda::allocate_on(device, 4L * (count + wanted) + 1024);
  cuda::Scratch scratch(memory.get(), 4L * (count + wanted) + 1024);
  const cuda::Row row{count};
  auto* rows = scratch.take<cuda::Row>(1);
  const Tensor in = Tensor::contiguous(scratch.take<float>(count), 1, count);
  const IndexTensor out = IndexTensor::contiguous(scratch.take<int32_t>(wanted), 1, wanted);
  stream.copy(rows, &row, sizeof row);
  stream.copy(in.data, scores.data(), 4L * count);
  cuda::top_k(stream, {rows, 1}, in, {out});
  std::vector<int32_t> positions(wanted);
  stream.copy(positions.data(), out.data, 4L * wanted);
  stream.synchronize();
  return positions;
}

TEST(GpuKernels, TopKIsExactHoweverCloseTheScores) {
  constexpr int kCount = 32768;
  const std::vector<float> special = {0.0F, -0.0F, INFINITY, -INFINITY, -1, 1e-45F, -1e-45F};
  const std::function<float(uint64_t)> kinds[] = {
      [](uint64_t bits) { return 1 + static_cast<float>(bits % 4096) * 0x1p-23F; },
      [](uint64_t bits) { return -1 - static_cast<float>(bits % 3) * 0x1p-23F; },
      [](uint64_t) { return 7.0F; }, [&](uint64_t bits) { return special[bits % special.size()]; }};
  for (const auto& kind : kinds) {
    std::vector<float> scores(kCount);
    for (int i = 0; i < kCount; ++i) scores[i] = kind(random_bits(0, i));
    for (const int wanted : {1, 2048, kCount / 2, kCount - 1}) {
      std::vector<int32_t> order(kCount);
      std::iota(order.begin(), order.end(), 0);
      std::ranges::stable_sort(order, [&](int a, int b) { return scores[a] > scores[b]; });
      order.resize(wanted);
      std::ranges::sort(order);
      EXPECT_EQ(top_k(scores, wanted), order) << wanted;
    }
  }
}

TEST(GpuKernels, AnUploadsSourceIsFreeOnReturn) {
  constexpr int kCount = 300'001;  // Four of these go twice round the pinned buffers.
  const auto backend = cuda::make_backend(0);
  const Owned<int32_t> rows(*backend, 4, kCount);
  std::vector<int32_t> source(kCount);
  for (int row = 0; row < 4; ++row) {
    std::iota(source.begin(), source.end(), row * kCount);
    upload(*backend, source, rows.view().slice_rows(row, 1));
  }
  source.resize(4L * kCount);
  std::iota(source.begin(), source.end(), 0);
  EXPECT_TRUE(download(*backend, rows.view()) == source);
}

TEST(GpuKernels, PagesLiePastTwoGigabytes) {
  constexpr int kPages = 32'000;
  const auto attend = [](int page) {
    const auto backend = cuda::make_backend(0);
    reserve(*backend);
    const auto cache =
        backend->make_cache({RecordSpec::Kind::kLatent, CacheFormat::kBf16, 1, 512, 64}, kPages);
    const std::vector<PageId> pages = {page};
    Batch batch;
    batch.append(std::vector<Token>(5), 0, pages);
    backend->prepare(batch);
    Operands make(*backend);
    backend->write_cache(*cache, make.random(5, 1, 512), make.random(5, 1, 64));
    const Queries queries{make.random(5, 2, 512), make.random(5, 2, 64)};
    backend->attend(*cache, {0, 1}, queries, queries.first);
    return make.outcome(queries.first);
  };
  EXPECT_EQ(distance(attend(0), attend(kPages - 1)), 0);
}

TEST(GpuKernels, PageTablesThatOutgrowTheirBufferEndItsGraphs) {
  const auto backend = cuda::make_backend(0);
  reserve(*backend);
  const std::vector<PageId> pages(20'000);
  const auto runs_anew = [&](int cached) {
    Batch batch;
    batch.append(std::vector<Token>(1), cached, pages);
    backend->prepare(batch);
    backend->pad();
    bool ran = false;
    Operands make(*backend);
    const Tensor x = make.random(1, 1, 1);
    backend->run_graph(0, [&] {
      ran = true;
      backend->add(x, 1, x);
    });
    return ran;
  };
  EXPECT_TRUE(runs_anew(0));
  EXPECT_TRUE(runs_anew(19'000 * kPageTokens));
}

TEST(GpuKernels, RoutingChoosesDistinctExpertsWhateverTheLogits) {
  const auto route = [](Backend& backend, float logit, float bias) {
    reserve(backend);
    Operands make(backend);
    std::vector<float> logits(64, -3);
    logits[37] = logits[5] = logit;
    const Routing out{make.indices(1, std::vector(6, 0)), make.contiguous(1, std::vector(6, 0.0F))};
    backend.route(make.contiguous(1, logits), make.contiguous(1, std::vector(64, bias)),
                  {RouterSpec::Scoring::kSigmoid, 8, 2, 2, true}, out);
    return download(backend, out.experts);
  };
  ReferenceBackend reference(1);
  const auto backend = cuda::make_backend(0);
  for (const float logit : {-3.0F, NAN, INFINITY, -INFINITY}) {
    for (const float bias : {0.0F, -9.0F, NAN, -INFINITY})
      EXPECT_EQ(route(*backend, logit, bias), route(reference, logit, bias))
          << logit << " " << bias;
  }
}

}  // namespace
}  // namespace abyssal::check
