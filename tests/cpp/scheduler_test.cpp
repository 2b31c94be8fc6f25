#include "engine/scheduler.h"

#include <gtest/gtest.h>

namespace abyssal {
namespace {

using Rows = std::vector<int>;
using Requests = std::vector<RequestId>;

std::vector<Token> text(Token token, int size) { return std::vector(size, token); }

Rows rows_of(const Scheduler::Step& step) {
  Rows rows;
  for (const Segment& segment : step.batch.segments) rows.push_back(segment.rows);
  return rows;
}

// A whole step, in which every sequence that reaches its end generates a 0.
Scheduler::Step advance(Scheduler& scheduler) {
  Scheduler::Step step = scheduler.schedule();
  for (size_t i = 0; i < step.requests.size(); ++i) {
    if (step.batch.segments[i].length() == std::ssize(scheduler.tokens(step.requests[i])))
      scheduler.append(step.requests[i], 0);
  }
  scheduler.publish();
  return step;
}

TEST(Scheduler, DecodesBesideWholeChunks) {
  Scheduler scheduler({.pages = 10, .chunk = 16, .max_sequences = 2});
  scheduler.add(0, text(1, 5));
  scheduler.add(1, text(1, 20));
  scheduler.add(2, text(1, 3));
  EXPECT_EQ(rows_of(advance(scheduler)), (Rows{5}));
  EXPECT_EQ(rows_of(advance(scheduler)), (Rows{1, 16}));
  scheduler.remove(0);
  const Scheduler::Step step = advance(scheduler);
  EXPECT_EQ(rows_of(step), (Rows{4, 3}));
  EXPECT_EQ(step.batch.output_rows, (Rows{3, 6}));
  EXPECT_EQ(step.requests, (Requests{1, 2}));
}

TEST(Scheduler, ANewcomerTakesThePlaceOrThePagesOfALaterPriority) {
  for (const auto& [pages, places] : {std::pair(10, 2), std::pair(4, 9)}) {
    Scheduler scheduler({.pages = pages, .chunk = 512, .max_sequences = places});
    for (RequestId id = 0; id < 3; ++id) {
      scheduler.add(id, text(1, 100));
      scheduler.set_priority(id, id > 0 ? 1 : 0);
    }
    EXPECT_EQ(advance(scheduler).requests, (Requests{0, 1}));
    scheduler.add(3, text(2, 100));
    scheduler.add(4, text(2, 100));
    EXPECT_EQ(advance(scheduler).requests, (Requests{0, 3}));
  }
}

TEST(Scheduler, HasNoWorkWhileAPausedSequenceHoldsEveryPage) {
  Scheduler scheduler({.pages = 2, .chunk = 512, .max_sequences = 2});
  scheduler.add(0, text(1, 100));
  advance(scheduler);
  scheduler.pause(0, true);
  scheduler.add(1, text(2, 10));
  EXPECT_FALSE(scheduler.empty());
  EXPECT_EQ(advance(scheduler).requests, Requests{});
  EXPECT_TRUE(scheduler.empty());
  scheduler.pause(0);
  EXPECT_EQ(advance(scheduler).requests, Requests{1});
}

TEST(Scheduler, ALongPromptStallsNeitherAShortOneNorItsDecoding) {
  Scheduler scheduler({.pages = 20, .chunk = 32, .max_sequences = 4});
  scheduler.add(0, text(1, 1000));
  scheduler.add(1, text(2, 10));
  EXPECT_EQ(advance(scheduler).requests, (Requests{0}));
  EXPECT_EQ(advance(scheduler).requests, (Requests{1}));
  for (int done = 32; done < 1000; done += 32) {
    const Scheduler::Step step = advance(scheduler);
    ASSERT_EQ(step.requests, (Requests{1, 0}));
    ASSERT_EQ(rows_of(step), (Rows{1, std::min(32, 1000 - done)}));
    ASSERT_FALSE(step.only_decodes);
  }
  EXPECT_TRUE(advance(scheduler).only_decodes);
}

TEST(Scheduler, AStreamOfShortPromptsDoesNotStarveALongOne) {
  Scheduler scheduler({.pages = 40, .chunk = 32, .max_sequences = 30});
  scheduler.add(0, text(1, 320));
  for (RequestId id = 1; id < 20; ++id) {
    scheduler.add(id, text(2, 20));
    advance(scheduler);
  }
  EXPECT_EQ(scheduler.tokens(0).size(), 321);
}

TEST(Scheduler, TheYoungestGivesWayAndRecomputesItsOwnTokensAsDecodeRows) {
  Scheduler scheduler({.pages = 2, .chunk = 100, .max_sequences = 2});
  scheduler.add(0, text(1, 50));
  scheduler.add(1, text(2, 30));
  for (int size = 50; size <= 64; ++size) ASSERT_EQ(advance(scheduler).requests, (Requests{0, 1}));
  EXPECT_EQ(advance(scheduler).requests, (Requests{0}));
  EXPECT_EQ(scheduler.occupancy().preemptions, 1);
  EXPECT_EQ(scheduler.occupancy().waiting, 1);

  scheduler.remove(0);
  const Scheduler::Step step = advance(scheduler);
  EXPECT_EQ(rows_of(step), (Rows{30, 8, 7}));
  EXPECT_EQ(step.batch.output_rows, (Rows{44}));
}

TEST(Scheduler, ARepeatComputesOnlyTheSegmentThatEndedTheFirstRun) {
  Scheduler scheduler({.pages = 10, .chunk = 512, .max_sequences = 2, .reuses_prefixes = true});
  for (const auto& [size, tail] : {std::pair(65, 1), {128, 64}, {150, 22}}) {
    scheduler.add(0, text(size, size));
    EXPECT_EQ(rows_of(advance(scheduler)), (Rows{size - tail, tail}));
    EXPECT_EQ(scheduler.reused(0), 0);
    scheduler.remove(0);
    scheduler.add(1, text(size, size));
    EXPECT_EQ(rows_of(advance(scheduler)), (Rows{tail}));
    EXPECT_EQ(scheduler.reused(1), size - tail);
    scheduler.remove(1);
  }
}

TEST(Scheduler, NothingIsReusedUnasked) {
  Scheduler scheduler({.pages = 10, .chunk = 512, .max_sequences = 2});
  scheduler.add(0, text(1, 150));
  scheduler.add(1, text(1, 150));
  EXPECT_EQ(rows_of(advance(scheduler)), (Rows{150, 150}));
  scheduler.remove(0);
  EXPECT_EQ(scheduler.occupancy().used_pages, 3);
  EXPECT_EQ(scheduler.occupancy().cached_pages, 0);
}

TEST(Scheduler, APromptThatIsCancelledLeavesWhatItHadComputed) {
  Scheduler scheduler({.pages = 10, .chunk = 140, .max_sequences = 2, .reuses_prefixes = true});
  scheduler.add(0, text(1, 500));
  advance(scheduler);
  scheduler.remove(0);
  EXPECT_EQ(scheduler.occupancy().cached_pages, 2);
  scheduler.add(1, text(1, 500));
  EXPECT_EQ(advance(scheduler).batch.segments[0].cached, 128);
}

TEST(Scheduler, TwinsThatArriveTogetherComputeTheirPrefixOnce) {
  Scheduler scheduler({.pages = 6, .chunk = 128, .max_sequences = 3, .reuses_prefixes = true});
  for (RequestId id = 0; id < 3; ++id) scheduler.add(id, text(1, 200));
  EXPECT_EQ(rows_of(advance(scheduler)), (Rows{128}));
  EXPECT_EQ(rows_of(advance(scheduler)), (Rows{64, 8}));
  EXPECT_EQ(rows_of(advance(scheduler)), (Rows{1, 8, 8}));
  EXPECT_EQ(scheduler.reused(2), 192);
  EXPECT_EQ(scheduler.occupancy().used_pages, 6);
}

TEST(Scheduler, ATwinKeepsItsPlaceWhileItWaits) {
  Scheduler scheduler({.pages = 20, .chunk = 128, .max_sequences = 3, .reuses_prefixes = true});
  scheduler.add(0, text(1, 200));
  scheduler.add(1, text(1, 200));
  scheduler.add(2, text(2, 5));
  scheduler.add(3, text(3, 5));
  for (int i = 0; i < 4; ++i) advance(scheduler);
  EXPECT_EQ(advance(scheduler).requests, (Requests{0, 1, 2}));
}

TEST(Scheduler, ATwinGoesOnAloneIfTheOtherIsCancelled) {
  Scheduler scheduler({.pages = 10, .chunk = 64, .max_sequences = 2, .reuses_prefixes = true});
  scheduler.add(0, text(1, 200));
  scheduler.add(1, text(1, 200));
  advance(scheduler);
  scheduler.remove(0);
  EXPECT_EQ(advance(scheduler).requests, (Requests{1}));
  EXPECT_EQ(scheduler.reused(1), 64);
}

}  // namespace
}  // namespace abyssal
