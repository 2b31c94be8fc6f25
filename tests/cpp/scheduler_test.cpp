#include "engine/scheduler.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <random>

namespace abyssal {
namespace {

using Rows = std::vector<int>;

Rows rows_of(const Scheduler::Step& step) {
  Rows rows;
  for (const Segment& segment : step.batch.segments) rows.push_back(segment.rows);
  return rows;
}

TEST(Scheduler, DecodesBesideWholeChunks) {
  Scheduler scheduler(10, 16, 2);
  scheduler.add(0, std::vector<Token>(5));
  scheduler.add(1, std::vector<Token>(20));
  scheduler.add(2, std::vector<Token>(3));
  EXPECT_EQ(rows_of(scheduler.schedule()), (Rows{5}));
  scheduler.append(0, 0);
  EXPECT_EQ(rows_of(scheduler.schedule()), (Rows{1, 16}));
  scheduler.remove(0);
  const Scheduler::Step step = scheduler.schedule();
  EXPECT_EQ(rows_of(step), (Rows{4, 3}));
  EXPECT_EQ(step.batch.output_rows, (Rows{3, 6}));
  EXPECT_EQ(step.requests, (std::vector<RequestId>{1, 2}));
}

// Plays the cache: every token is its request's id, and each step must find its own in its pages.
TEST(Scheduler, ACrowdedPoolFinishesEveryoneAndMixesNothing) {
  constexpr int kPages = 5;
  constexpr int kChunk = 48;
  constexpr int kSequences = 4;
  std::mt19937 generator(3);
  Scheduler scheduler(kPages, kChunk, kSequences);
  std::map<RequestId, size_t> final_size;
  for (Token id = 0; id < 60; ++id) {
    const size_t prompt = 1 + generator() % 120;
    scheduler.add(id, std::vector<Token>(prompt, id));
    final_size[id] = prompt + 1 + generator() % 200;
  }

  std::vector<std::pair<Token, int>> slots(size_t{kPages} * kPageTokens);
  int starts = 0;
  while (!scheduler.empty()) {
    const Scheduler::Step step = scheduler.schedule();
    ASSERT_GT(step.batch.rows(), 0);
    ASSERT_LE(step.batch.rows(), kChunk + 4 * kSequences);
    for (const Segment& segment : step.batch.segments) {
      starts += segment.cached == 0 ? 1 : 0;
      const Token id = step.batch.tokens[segment.first_row];
      for (int position = 0; position < segment.length(); ++position) {
        auto& slot =
            slots[segment.pages[position / kPageTokens] * kPageTokens + position % kPageTokens];
        if (position >= segment.cached) slot = {id, position};
        ASSERT_EQ(slot, std::pair(id, position));
      }
    }
    for (size_t i = 0; i < step.requests.size(); ++i) {
      const RequestId id = step.requests[i];
      const Segment& segment = step.batch.segments[i];
      const auto outputs = std::ranges::count_if(step.batch.output_rows, [&](int row) {
        return row >= segment.first_row && row < segment.first_row + segment.rows;
      });
      if (outputs == 0) continue;
      const auto accepted = static_cast<int>(generator() % outputs);
      scheduler.append(id, static_cast<Token>(id), accepted);
      ASSERT_EQ(scheduler.tokens(id).size(), segment.length() - outputs + accepted + 2);
      const auto left = static_cast<int>(final_size[id] - scheduler.tokens(id).size());
      if (left == 0) {
        scheduler.remove(id);
      } else {
        const int drafts = scheduler.make_room_for_drafts(
            id, std::min(static_cast<int>(generator() % 4), left - 1));
        scheduler.add_drafts(id, std::vector(drafts, static_cast<Token>(id)));
      }
    }
  }
  EXPECT_GT(starts, 60) << "nobody was preempted";
  EXPECT_EQ(scheduler.free_pages(), kPages);
}

}  // namespace
}  // namespace abyssal
