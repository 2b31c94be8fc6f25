#pragma once

#include <array>
#include <span>
#include <vector>

#include "abyssal/request.h"
#include "engine/odds.h"
#include "load/settings.h"

namespace abyssal {

// Lookup drafts: guesses that a sequence goes on as it did after an earlier run of its last tokens.
// Every token that arrives shows whether the guess was right, so the odds cost no step to learn.
class Lookup {
 public:
  // Takes in the tokens that it hasn't seen. Those of the first call are only indexed.
  void follow(std::span<const Token> tokens);

  // That each draft stands if its forerunners do. All zero without a match.
  std::array<double, kMaxLookups> chances() const;
  // `tokens` are those last followed. There must be a match.
  std::vector<Token> drafts(std::span<const Token> tokens, int count) const;

 private:
  struct Match {
    int source = 0;  // Where the token to come is copied from.
    int length = 0;  // 0: there is none.
  };

  int32_t& latest_after(Token first, Token second);
  void index(std::span<const Token> tokens);
  void judge(std::span<const Token> tokens);
  void search(std::span<const Token> tokens);

  // Hash chains of the positions that follow each pair of tokens, latest first. 0 ends a chain.
  std::vector<int32_t> latest_;
  std::vector<int32_t> earlier_;  // By position.
  Match match_;
  int lost_source_ = 0;  // Where the last long match broke, in the source and in the copy.
  int lost_at_ = 0;
  std::array<Odds, 5> odds_;  // For matches of 2 or 3 tokens, 4 to 7, and so on.
};

}  // namespace abyssal
