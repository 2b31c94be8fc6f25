#include "weights/expert_cache.h"

#include <cstdlib>

#include "core/error.h"
#include "core/file.h"
#include "support.h"

namespace abyssal {
namespace {

// Takes a layer's turn as the engine does, and returns its hits.
int take_turn(ExpertCache& cache, int layer, const std::vector<int>& choices, int rows) {
  cache.count(layer, choices, rows);
  int hits = 0;
  std::vector<int> held;
  for (int expert = 0; expert < std::ssize(choices); ++expert) {
    if (choices[expert] == 0) continue;
    const int slot = cache.slot_of(layer, expert);
    hits += slot != ExpertCache::kNone ? 1 : 0;
    held.push_back(slot != ExpertCache::kNone ? slot : cache.claim(layer, expert));
    cache.pin(held.back());
    if (held.size() <= 8) continue;
    cache.release(held[0]);
    held.erase(held.begin());
  }
  for (const int slot : held) cache.release(slot);
  return hits;
}

std::vector<int> choosing(int experts, int first, int count) {
  std::vector<int> choices(experts);
  std::fill_n(&choices[first], count, 1);
  return choices;
}

TEST(ExpertCache, ItsHitsOnARealTraceAreWithinAPointOfTheBestSimplePolicy) {
  constexpr int kTokens = 300;
  constexpr int kLayers = 26;
  constexpr int kChosen = 8;
  const char* data = std::getenv("ABYSSAL_TEST_DATA");
  if (data == nullptr) GTEST_SKIP() << "ABYSSAL_TEST_DATA is not set";
  const TemporaryFolder folder;
  const std::string unzip = "python3 -m zipfile -e \"$ABYSSAL_TEST_DATA/routing_kimi_linear.npz\" ";
  // NOLINTNEXTLINE(bugprone-command-processor): the trace is zipped, and C++ has no unzip.
  ASSERT_EQ(std::system((unzip + folder.path().string()).c_str()), 0);
  const File file(folder.path() / "experts.npy");
  const int count = kTokens * kLayers * kChosen;
  const std::string trace = file.read_text(file.size() - count, count);

  // The best of LRU, and of counts with half-lives of 8 tokens, 32 or for ever.
  for (const auto& [share, best] :
       {std::pair{2, 25.3}, {5, 40.2}, {10, 54.3}, {20, 68.9}, {40, 83.6}}) {
    ExpertCache cache(256, std::vector<int>(kLayers), std::array{kLayers * 256 * share / 100});
    int hits = 0;
    for (int turn = 0; turn < kTokens * kLayers; ++turn) {
      std::vector<int> choices(256);
      for (int i = 0; i < kChosen; ++i) ++choices[static_cast<uint8_t>(trace[turn * kChosen + i])];
      hits += take_turn(cache, turn % kLayers, choices, 1);
    }
    RecordProperty(concat("hits_at_", share), concat(100.0 * hits / count));
    EXPECT_GT(100.0 * hits / count, best - 1) << share;
  }
}

TEST(ExpertCache, APromptLeavesWhatDecodeKeepsChoosing) {
  ExpertCache cache(256, {0, 0}, std::array{40});
  const auto decode = [&] {
    return take_turn(cache, 0, choosing(256, 100, 8), 1) +
           take_turn(cache, 1, choosing(256, 30, 8), 1);
  };
  EXPECT_EQ(decode(), 0);
  EXPECT_EQ(decode(), 16);
  for (const int layer : {0, 1}) take_turn(cache, layer, std::vector<int>(256, 128), 4096);
  EXPECT_EQ(decode(), 16);
}

TEST(ExpertCache, PinnedSlotsAndOtherPoolsAreNeverTaken) {
  ExpertCache cache(4, {0, 1}, std::array{1, 2});
  EXPECT_EQ(cache.claim(1, 3), 1);
  EXPECT_EQ(cache.claim(1, 2), 2);
  EXPECT_EQ(cache.claim(1, 0), ExpertCache::kNone);
  cache.release(2);
  EXPECT_EQ(cache.claim(1, 0), 2);
  EXPECT_EQ(cache.slot_of(1, 2), ExpertCache::kNone);
  EXPECT_EQ(cache.claim(0, 0), 0);
}

}  // namespace
}  // namespace abyssal
