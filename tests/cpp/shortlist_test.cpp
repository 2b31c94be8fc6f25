#include "engine/shortlist.h"

#include "tiny_engine.h"

namespace abyssal {
namespace {

constexpr int kLargeVocab = 80003;

bool lists(const std::vector<int32_t>& panels, Token token) {
  return std::ranges::binary_search(panels, token / kPanelRows);
}

TEST(Shortlist, HasCommonSpecialAndRecentTokens) {
  std::vector<Token> tokens(3000, 7);
  tokens[10] = 50000;
  tokens[2000] = 60000;
  const std::vector<int32_t> panels = shortlist_for(tokens, kLargeVocab, 0.02);
  for (const Token token : {0, 32767, 60000, 76000, kLargeVocab - 1})
    EXPECT_TRUE(lists(panels, token)) << token;
  for (const Token token : {32768, 50000, 70000}) EXPECT_FALSE(lists(panels, token)) << token;
  EXPECT_TRUE(shortlist_for(std::vector<Token>(9, 7), 50000, 0.5).empty());
}

TEST(Shortlist, IsDroppedWhereItWouldLoseMoreThanItSaves) {
  std::vector<Token> tokens(256, 7);
  for (int i = 0; i < 20; ++i) tokens[i] = tokens[100 + i] = 40000 + 100 * i;
  EXPECT_TRUE(shortlist_for(tokens, kLargeVocab, 0.07).empty());
  EXPECT_FALSE(shortlist_for(tokens, kLargeVocab, 0.08).empty());
  for (int i = 20; i < 30; ++i) tokens[i] = 40000 + 100 * i;
  EXPECT_TRUE(shortlist_for(tokens, kLargeVocab, 0.7).empty());
}

TEST(Shortlist, ChangesNoOutput) {
  const TinyCheckpoint model(R"({"vocab_size": 80003})");
  const auto reply = [&](int drafts, Token favourite) {
    Options options = serving(2, 64);
    options.draft_tokens = drafts;
    Request request = request_for(random_tokens(40, 1), 8);
    request.logprobs = 5;
    request.sampling.logit_bias = {{favourite, 1000}};
    return model.load(options).generate({request}).at(0);
  };
  // A token that is not listed can't be drafted until it has come once.
  for (const Token favourite : {20000, 50000}) {
    const Completion drafted = reply(1, favourite);
    EXPECT_EQ(drafted.token_ids, std::vector(8, favourite));
    EXPECT_GT(accepted_drafts(drafted), 0);
    const Completion plain = reply(0, favourite);
    for (size_t i = 0; i < plain.logprobs.size(); ++i)
      EXPECT_EQ(drafted.logprobs.at(i).chosen.logprob, plain.logprobs[i].chosen.logprob);
  }
}

}  // namespace
}  // namespace abyssal
