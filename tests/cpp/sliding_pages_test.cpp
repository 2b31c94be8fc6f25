// Which windows the prefix cache keeps, when it can't keep all.
#include <gtest/gtest.h>

#include <numeric>

#include "engine/scheduler.h"

namespace abyssal {
namespace {

class Windows : public testing::Test {
 protected:
  static constexpr int kPage = 256;
  static constexpr int kSlidingPages = 16;

  // So many pages of a text, and a few tokens more.
  static std::vector<Token> text(Token first, int pages) {
    std::vector<Token> tokens(pages * kPage + 10);
    std::iota(tokens.begin(), tokens.end(), first);
    return tokens;
  }

  // The start of another, which then goes its own way.
  static std::vector<Token> parting(std::vector<Token> tokens, int pages, Token mark) {
    tokens[pages * kPage + 5] = mark;
    return tokens;
  }

  // Runs a request whose reply is zeros, and returns how many pages it reused.
  int reuse(const std::vector<Token>& prompt, int reply = 1) {
    const RequestId id = next_id_++;
    scheduler_.add(id, prompt);
    while (scheduler_.tokens(id).size() < prompt.size() + reply) {
      const Scheduler::Step step = scheduler_.schedule();
      if (step.batch.segments.back().length() == std::ssize(scheduler_.tokens(id)))
        scheduler_.append(id, 0);
      scheduler_.publish();
    }
    const int reused = scheduler_.reused(id);
    scheduler_.remove(id);
    return reused / kPage;
  }

  Scheduler scheduler_{{1000, 512, 1, true, false, {kPage, 1}, kSlidingPages}};
  RequestId next_id_ = 0;
};

TEST_F(Windows, APromptsEndOutlivesALongReplyAndALongPromptOfAnother) {
  const std::vector<Token> prompt = text(1, 37);
  EXPECT_EQ(reuse(prompt, 30 * kPage), 0);
  reuse(text(2, 300));

  std::vector<Token> with_reply = prompt;
  with_reply.resize(prompt.size() + 31L * kPage);
  EXPECT_EQ(reuse(with_reply), 67);
  EXPECT_EQ(reuse(prompt), 37);
}

TEST_F(Windows, ThoseOfALongPromptAreSpreadOverIt) {
  const std::vector<Token> prompt = text(1, 100);
  reuse(prompt);
  const int reused = reuse(parting(prompt, 61, -1));
  EXPECT_LT(reused, 61);
  EXPECT_GE(reused, 48);
}

TEST_F(Windows, OneIsKeptWhereTwoPromptsParted) {
  const std::vector<Token> prompt = text(1, 100);
  reuse(prompt);
  EXPECT_LT(reuse(parting(prompt, 23, -1)), 23);
  EXPECT_EQ(reuse(parting(prompt, 23, -2)), 23);
}

TEST_F(Windows, ManyTurnsOfOneConversationFlushNeitherItsStartNorAnother) {
  const std::vector<Token> other = text(-9, 30);
  reuse(other);
  reuse(text(1, 40));
  reuse(parting(text(1, 40), 23, -1));
  for (int pages = 41; pages < 100; ++pages) ASSERT_EQ(reuse(text(1, pages)), pages - 1);
  EXPECT_EQ(reuse(other), 30);
  EXPECT_EQ(reuse(parting(text(1, 40), 23, -2)), 23);
  EXPECT_GE(reuse(parting(text(1, 40), 39, -2)), 32);
}

TEST_F(Windows, ALongConversationOutlivesManyShortRequests) {
  reuse(text(0, 400));
  for (int other = 1; other <= 250; ++other) reuse(text(other, 2));
  EXPECT_EQ(reuse(text(0, 401)), 400);
}

TEST_F(Windows, NoneStaysForEver) {
  const std::vector<Token> prompt = text(0, 3);
  reuse(prompt);
  for (int other = 1; other <= 4 * kSlidingPages; ++other) reuse(text(other, 1));
  EXPECT_EQ(reuse(prompt), 0);
  EXPECT_EQ(reuse(text(4 * kSlidingPages, 1)), 1);
}

TEST_F(Windows, PagesAreReportedInUnitsOf64Tokens) {
  reuse(text(0, 3));
  scheduler_.add(next_id_, text(1, 1));
  scheduler_.schedule();
  const Occupancy occupancy = scheduler_.occupancy();
  EXPECT_EQ(occupancy.pages, 4000);
  EXPECT_EQ(occupancy.used_pages, 8);
  EXPECT_EQ(occupancy.cached_pages, 12);
}

}  // namespace
}  // namespace abyssal
