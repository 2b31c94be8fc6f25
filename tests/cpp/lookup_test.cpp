#include "engine/lookup.h"

#include <gtest/gtest.h>

#include <numeric>

#include "core/random.h"
#include "tiny_engine.h"

namespace abyssal {
namespace {

using Tokens = std::vector<Token>;

Tokens counting(Token first, int count) {
  Tokens tokens(count);
  std::iota(tokens.begin(), tokens.end(), first);
  return tokens;
}

struct Text {
  Text& add(const Tokens& more) {
    tokens.insert(tokens.end(), more.begin(), more.end());
    lookup.follow(tokens);
    return *this;
  }
  double chance() const { return lookup.chances()[0]; }
  Tokens drafts(int count) const { return lookup.drafts(tokens, count); }

  Tokens tokens;
  Lookup lookup;
};

TEST(Lookup, NeedsTwoTokensInCommon) {
  EXPECT_EQ(Text().add({4}).chance(), 0);
  EXPECT_EQ(Text().add({4, 5, 6, 4}).chance(), 0);
  EXPECT_EQ(Text().add({4, 5, 6, 4}).add({5}).drafts(1), Tokens{6});
}

TEST(Lookup, TakesTheLongestMatchAndOfThoseTheLatest) {
  EXPECT_EQ(Text().add({1, 2, 3, 7, 0, 2, 3, 8, 1, 2, 3}).drafts(2), (Tokens{7, 0}));
  EXPECT_EQ(Text().add({1, 2, 3, 7, 0, 2, 3, 8, 9, 2, 3}).drafts(2), (Tokens{8, 9}));
}

TEST(Lookup, GoesOnWithWhatRepeats) {
  EXPECT_EQ(Text().add({9, 1, 2, 3, 1, 2}).drafts(7), (Tokens{3, 1, 2, 3, 1, 2, 3}));
}

TEST(Lookup, ResumesACopyAfterAnEdit) {
  Text text;
  text.add(counting(100, 80)).add({121, 122, 7}).add(counting(100, 20));
  EXPECT_EQ(text.add({5, 6, 121, 122}).drafts(2), (Tokens{123, 124}));
}

TEST(Lookup, LearnsHowOftenItIsRight) {
  Text copy;
  EXPECT_GT(copy.add(counting(0, 200)).add(counting(0, 100)).chance(), 0.99);

  Text noise;  // Every pair recurs, and says nothing of what follows.
  for (int i = 0; i < 5000; ++i) noise.add({static_cast<Token>(random_bits(1, i) % 16)});
  EXPECT_GT(noise.chance(), 0);
  EXPECT_LT(noise.chance(), 0.2);
}

TEST(Lookup, FindsTheStartOfATextThatHasOutgrownItsTable) {
  Text text;
  for (Token first = 0; first < 100'000; first += 1000) text.add(counting(first, 1000));
  EXPECT_EQ(text.add({0, 1}).drafts(2), (Tokens{2, 3}));
}

// Its prompt has begun a copy of its own start. The model is made to go on with that, but for every
// 23rd token, where it chooses among the odd ones.
Request copying(int size) {
  constexpr int kBegun = 40;
  const Tokens text = random_tokens(size - kBegun, size);
  Request request = request_for(joined(text, std::span(text).first(kBegun)), 75, size);
  request.constraint = [=](std::span<const Token> generated, std::span<uint32_t> allowed) {
    const bool edits = std::ssize(generated) % 23 == 1 + size % 8;
    const Token copied = text[(kBegun + generated.size()) % text.size()];
    std::ranges::fill(allowed, 0);
    allowed[edits ? 0 : copied / 32] = edits ? 0xAAAAAAAA : 1U << copied % 32;
  };
  return request;
}

// The tuner goes by the clock, but its first choice doesn't: seven drafts, which cross a page here,
// and fail at each place in turn.
void expect_the_same_bits(const TinyCheckpoint& model, const char* cache, int pages) {
  Options options = serving(pages, 64);
  options.cache = cache;
  options.prefix_cache = false;
  options.draft_tokens = 0;
  std::vector<Request> requests;
  for (int size = 120; size < 128; ++size) requests.push_back(copying(size));
  const std::vector<Completion> plain = model.load(options).generate(requests);

  options.draft_tokens = {};
  const std::vector<Completion> together = model.load(options).generate(requests);
  for (size_t i = 0; i < requests.size(); ++i) {
    const Completion alone = model.load(options).generate({requests[i]})[0];
    EXPECT_TRUE(agree(plain[i], alone)) << cache << " " << i;
    EXPECT_TRUE(agree(plain[i], together[i])) << cache << " " << i;
    EXPECT_GE(alone.drafts.size(), std::min<size_t>(1 + i, kMaxLookups));
  }
}

TEST(Lookup, ChangesNoBitUnderAConstraint) {
  expect_the_same_bits(TinyCheckpoint(), "f32", 9);  // With so few pages, some are preempted.
  expect_the_same_bits(TinyCheckpoint(R"({"num_nextn_predict_layers": 0})"), "q8", 64);
}

TEST(Lookup, ChangesNoBitOfV4) { expect_the_same_bits(TinyCheckpoint(kTinyV4Changes), "fp8", 64); }

}  // namespace
}  // namespace abyssal
