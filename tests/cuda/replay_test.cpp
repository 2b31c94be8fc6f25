// Replayed decode steps, held to the same steps run eagerly, while lengths and batches change.
#include <numeric>

#include "backend/cuda/cuda_backend.h"
#include "check/suite.h"
#include "engine/model_runner.h"
#include "tiny_engine.h"

namespace abyssal {
namespace {

// Pads as ever, but runs every pass anew.
class NeverReplays final : public cuda::CudaBackend {
 public:
  NeverReplays() : CudaBackend(0, true) {}
  void run_graph(int /*key*/, const std::function<void()>& pass) override { pass(); }
};

// Counts the passes that were not run anew.
class Counting final : public cuda::CudaBackend {
 public:
  explicit Counting(int& replays) : CudaBackend(0, true), replays_(replays) {}
  void run_graph(int key, const std::function<void()>& pass) override {
    bool ran = false;
    CudaBackend::run_graph(key, [&] {
      ran = true;
      pass();
    });
    replays_ += ran ? 0 : 1;
  }

 private:
  int& replays_;
};

// The logits of sequences that grow by 1 to 4 tokens a step, in batches of 3 to 7 rows, of which
// only 4 need no padding. They cross the pages at 64, 128 and 192, the selection's 128, and the
// multiples of 32 at which the plan cuts them anew.
check::Outcome decode(const TinyCheckpoint& model, Options options,
                      std::unique_ptr<Backend> backend) {
  constexpr int kPagesEach = 5;
  options.device = "cuda";
  options.draft_tokens = 0;
  options.max_context = 3 * kPagesEach * kPageTokens;
  ModelRunner runner(model.path(), Settings(options), {}, std::move(backend));
  std::vector<PageId> pages(3L * kPagesEach);
  std::iota(pages.rbegin(), pages.rend(), 0);
  const auto pages_of = [&](int64_t i) {
    return std::span(pages).subspan(i * kPagesEach, kPagesEach);
  };

  int lengths[] = {1, 58, 120};
  for (int i = 0; i < 3; ++i) {
    Batch batch;
    batch.append(random_tokens(lengths[i], i), 0, pages_of(i));
    runner.write_random_kv(batch);
  }
  check::Outcome outcome{{}, kTinyVocab};
  const auto take = [&](int, Logits& logits) {
    std::ranges::copy(logits.values(), std::back_inserter(outcome.values));
  };
  for (int step = 0; step < 26; ++step) {
    Batch batch;
    for (int turn = 0; turn < 3; ++turn) {
      const int i = (turn + step) % 3;
      const int rows = step < 4 ? 1 : i == 2 ? 4 : (step + i) % (3 - i);
      if (rows > 0) batch.append(random_tokens(rows, 3 * step + i), lengths[i], pages_of(i));
      lengths[i] += rows;
    }
    batch.output_rows.resize(batch.rows());
    std::iota(batch.output_rows.begin(), batch.output_rows.end(), 0);
    runner.run(batch, {take});
  }
  EXPECT_TRUE(std::isfinite(max_magnitude(outcome.values)));
  return outcome;
}

struct Setting {
  const char* name;
  const char* changes;
  const char* cache;
  const char* experts;
};

class Replay : public testing::TestWithParam<Setting> {
 protected:
  Options options(const char* cache) const {
    Options options = serving(0, 128);
    options.cache = cache;
    options.experts = GetParam().experts;
    return options;
  }

  TinyCheckpoint model_{GetParam().changes};
};

TEST_P(Replay, GivesTheBitsOfEagerSteps) {
  int replays = 0;
  const Options given = options(GetParam().cache);
  EXPECT_EQ(decode(model_, given, std::make_unique<Counting>(replays)).values,
            decode(model_, given, std::make_unique<NeverReplays>()).values);
  EXPECT_GE(replays, 20);
}

// In the exact mode, whose kernels are the same at every width. Its first steps are dense.
TEST(ReplayPadding, ChangesNoRow) {
  const TinyCheckpoint model;
  for (const char* experts : {"gpu", "cpu"}) {
    Options exact = serving(0, 128);
    exact.experts = experts;
    EXPECT_LT(check::distance(decode(model, exact, std::make_unique<cuda::CudaBackend>(0, false)),
                              decode(model, exact, std::make_unique<cuda::CudaBackend>(0, true))),
              1e-5);
  }
}

INSTANTIATE_TEST_SUITE_P(
    All, Replay,
    testing::Values(Setting{"sparse", "{}", "fp8", "gpu"},
                    Setting{"experts_in_ram", "{}", "bf16", "cpu"},
                    Setting{"dense_at_full_width",
                            R"({"index_topk": 512, "kv_lora_rank": 512, "qk_rope_head_dim": 64,
                                "index_head_dim": 64, "num_attention_heads": 2, "qk_nope_head_dim": 8,
                                "v_head_dim": 8, "num_hidden_layers": 2, "index_topk_pattern": "FS"})",
                            "bf16", "gpu"}),
    [](const auto& info) { return info.param.name; });

}  // namespace
}  // namespace abyssal
