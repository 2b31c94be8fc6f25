#include "engine/shortlist.h"

#include <algorithm>

#include "core/numbers.h"
#include "formats/panels.h"

namespace abyssal {
namespace {

constexpr int kCommonTokens = 32768;
constexpr int kLastTokens = 4096;  // Vocabularies are padded after their special tokens.
constexpr size_t kRememberedTokens = 2048;
constexpr size_t kJudgedTokens = 256;
// Past this, so much weight is missing that a random number no longer picks the same token.
constexpr double kMostLacked = 0.1;

}  // namespace

std::vector<int32_t> shortlist_for(std::span<const Token> tokens, int vocab_size,
                                   double head_share) {
  if (vocab_size < 2 * (kCommonTokens + kLastTokens)) return {};
  std::vector<char> listed(ceil_div(vocab_size, kPanelRows));
  std::fill_n(listed.begin(), kCommonTokens / kPanelRows, 1);
  std::fill_n(listed.rbegin(), kLastTokens / kPanelRows, 1);

  tokens = tokens.last(std::min(tokens.size(), kRememberedTokens));
  const size_t judged = std::min(tokens.size(), kJudgedTokens);
  int lacked = 0;
  for (size_t i = 0; i < tokens.size(); ++i) {
    char& is_listed = listed[tokens[i] / kPanelRows];
    lacked += is_listed == 0 && i + judged >= tokens.size() ? 1 : 0;
    is_listed = 1;
  }
  if (lacked > std::min(head_share, kMostLacked) * static_cast<double>(judged)) return {};

  std::vector<int32_t> panels;
  for (int32_t panel = 0; panel < std::ssize(listed); ++panel) {
    if (listed[panel] == 1) panels.push_back(panel);
  }
  return panels;
}

}  // namespace abyssal
