// Which experts are hot and which are streamed, apart from any device.
#include <gtest/gtest.h>

#include <numeric>
#include <set>

#include "backend/cuda/offload/hot_set.h"
#include "backend/cuda/offload/rates.h"
#include "core/random.h"

namespace abyssal::cuda {
namespace {

HotSet in_order(const std::vector<int64_t>& sizes, int64_t room) {
  std::vector<int> order(sizes.size());
  std::iota(order.begin(), order.end(), 0);
  return {sizes, order, room};
}

std::set<int> holders(const HotSet& set) {
  std::set<int> all;
  for (const HotSet::Slot& slot : set.slots()) all.insert(slot.holder);
  return all;
}

// Returns the swaps.
int decode(HotSet& set, const std::vector<int>& choices, int steps) {
  size_t swaps = 0;
  for (int step = 0; step < steps; ++step) {
    set.count(0, choices, 1);
    swaps += set.rebalance(1).size();
  }
  return static_cast<int>(swaps);
}

TEST(HotSet, FollowsAChangeOfSubjectAndThenRests) {
  HotSet set = in_order(std::vector<int64_t>(6, 10), 29);
  EXPECT_EQ(set.bytes(), 20);
  EXPECT_EQ(decode(set, {0, 0, 0, 0, 1, 1}, 2), 0);
  EXPECT_EQ(decode(set, {0, 0, 0, 0, 1, 1}, 500), 2);
  EXPECT_EQ(holders(set), (std::set{4, 5}));
  EXPECT_EQ(decode(set, {0, 0, 1, 0, 0, 1}, 80), 1);
  EXPECT_EQ(holders(set), (std::set{2, 5}));
}

TEST(HotSet, EqualRivalsTakeNoTurns) {
  HotSet set = in_order({10, 10}, 10);
  for (int i = 0; i < 200; ++i) ASSERT_EQ(decode(set, {i % 2, 1 - i % 2}, 1), 0);
}

TEST(HotSet, ALongPromptDisplacesLittle) {
  HotSet set = in_order({10, 10}, 10);
  decode(set, {1, 0}, 30);
  set.count(0, std::vector{0, 4096}, 4096);
  EXPECT_TRUE(set.rebalance(1).empty());
}

TEST(HotSet, SlotsKeepTheirSizesAndGoToTheMostChosen) {
  std::vector<int64_t> sizes(60);
  for (int i = 0; i < 60; ++i) sizes[i] = 64L * (i % 3);
  HotSet set = in_order(sizes, 5L * 192);
  const std::vector<HotSet::Slot> first(set.slots().begin(), set.slots().end());
  ASSERT_EQ(first.size(), 10);
  std::vector<int> choices(60);
  for (int step = 0; step < 300; ++step) {
    for (int i = 0; i < 60; ++i)
      choices[i] = random_bits(step, i) % 10 < (i >= 45 ? 8U : 1U) ? 1 : 0;
    set.count(0, choices, 1);
    const std::set<int> before = holders(set);
    const std::vector<HotSet::Swap> swaps = set.rebalance(3);
    ASSERT_LE(swaps.size(), 3);
    for (const auto [slot, evicted] : swaps) {
      ASSERT_TRUE(before.contains(evicted) && !holders(set).contains(evicted));
      ASSERT_EQ(sizes[set.slots()[slot].holder], sizes[first[slot].holder]);
    }
  }
  EXPECT_EQ(holders(set), (std::set{46, 47, 49, 50, 52, 53, 55, 56, 58, 59}));
}

// V3 in q4, with RAM of 80 GB/s and PCIe 4.
constexpr ExpertRates kDesktop{
    .cpu_read = 3.1e-4, .cpu_row = 2.5e-5, .copy = 1e-3, .gpu_row = 1e-6};

double seconds_for(std::vector<int> rows, std::span<const int> streamed, const ExpertRates& rates) {
  double gpu = 0;
  for (const int expert : streamed) gpu += std::exchange(rows[expert], 0) * rates.gpu_row;
  double cpu = 0;
  for (const int count : rows)
    cpu += count > 0 ? std::max(rates.cpu_read, count * rates.cpu_row) : 0;
  return std::max({cpu, gpu, rates.copy * static_cast<double>(streamed.size())});
}

TEST(Split, NoOtherThresholdFinishesSooner) {
  for (const int mean : {4, 16, 128}) {
    std::vector<int> rows(256);
    for (int i = 0; i < 256; ++i) rows[i] = static_cast<int>(random_bits(mean, i) % (2UL * mean));
    for (const double copy : {2e-4, 1e-3, 1e-2}) {
      for (const double gpu_row : {1e-6, 1e-4}) {
        ExpertRates rates = kDesktop;
        rates.copy = copy;
        rates.gpu_row = gpu_row;
        const double seconds = seconds_for(rows, choose_streamed(rows, rates), rates);
        for (int least = rates.least_rows(); least <= 2 * mean + 20; ++least)
          ASSERT_LE(seconds, seconds_for(rows, choose_streamed(rows, least), rates) * (1 + 1e-9));
      }
    }
  }
}

TEST(Split, TheCpuKeepsWhatOnlyWaitsForTheRam) {
  EXPECT_EQ(kDesktop.least_rows(), 13);
  std::vector<int> rows(256, 12);
  rows[7] = 13;
  rows[200] = 90;
  EXPECT_EQ(choose_streamed(rows, kDesktop), (std::vector{200, 7}));
  EXPECT_TRUE(choose_streamed(std::vector{0, 30}, kDesktop).empty());  // Sooner done than sent.
}

}  // namespace
}  // namespace abyssal::cuda
