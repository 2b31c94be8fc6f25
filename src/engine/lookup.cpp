#include "engine/lookup.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace abyssal {
namespace {

constexpr int kKeyTokens = 2;
constexpr int kLongMatch = 8;
constexpr int kLongestMatch = 32;    // Longer ones are no likelier to go on.
constexpr int kMostCandidates = 64;  // So that no text makes a search slow.
// A copy that is being edited resumes within so many tokens of where it broke off.
constexpr int kEditTokens = 32;
// Until the sequence has shown its own.
constexpr double kUsualChances[] = {0.25, 0.45, 0.7, 0.85, 0.95};

int class_of(int length) {
  return static_cast<int>(std::bit_width<unsigned>(std::min(length, kLongestMatch))) - 2;
}

}  // namespace

int32_t& Lookup::latest_after(Token first, Token second) {
  const uint64_t pair = static_cast<uint64_t>(first) << 32 | static_cast<uint32_t>(second);
  return latest_[pair * 0x9E3779B97F4A7C15 >> (64 - std::countr_zero(latest_.size()))];
}

void Lookup::index(std::span<const Token> tokens) {
  if (tokens.size() >= latest_.size()) {
    latest_.assign(std::bit_ceil(2 * tokens.size()), 0);
    earlier_.clear();
  }
  for (auto at = static_cast<int>(earlier_.size()); at < std::ssize(tokens); ++at) {
    earlier_.push_back(
        at < kKeyTokens ? 0 : std::exchange(latest_after(tokens[at - 2], tokens[at - 1]), at));
  }
}

void Lookup::judge(std::span<const Token> tokens) {
  if (match_.length == 0) return;
  const bool stands = tokens[match_.source] == tokens.back();
  odds_[class_of(match_.length)].record(stands);
  if (!stands && match_.length >= kLongMatch) {
    lost_source_ = match_.source;
    lost_at_ = static_cast<int>(tokens.size());
  }
  match_ = stands ? Match{match_.source + 1, match_.length + 1} : Match{};
}

void Lookup::search(std::span<const Token> tokens) {
  const auto size = static_cast<int>(tokens.size());
  if (size < kKeyTokens) return;
  const bool was_copying = lost_at_ > 0 && size - lost_at_ <= kEditTokens;
  int source = latest_after(tokens[size - 2], tokens[size - 1]);
  for (int tried = 0; source > 0 && tried < kMostCandidates && match_.length < kLongestMatch;
       ++tried, source = earlier_[source]) {
    int length = 0;
    while (length < std::min(source, kLongestMatch) &&
           tokens[source - 1 - length] == tokens[size - 1 - length])
      ++length;
    if (length < kKeyTokens) continue;
    if (was_copying && source > lost_source_ && source <= lost_source_ + kEditTokens)
      length += kLongMatch;
    if (length > match_.length) match_ = {source, length};
  }
}

void Lookup::follow(std::span<const Token> tokens) {
  for (size_t size = earlier_.empty() ? tokens.size() : earlier_.size() + 1; size <= tokens.size();
       ++size) {
    judge(tokens.first(size));
    index(tokens.first(size));
    search(tokens.first(size));
  }
}

std::array<double, kMaxLookups> Lookup::chances() const {
  std::array<double, kMaxLookups> chances{};
  for (int place = 0; match_.length > 0 && place < kMaxLookups; ++place) {
    const int kind = class_of(match_.length + place);
    chances[place] = odds_[kind].chance(kUsualChances[kind]);
  }
  return chances;
}

std::vector<Token> Lookup::drafts(std::span<const Token> tokens, int count) const {
  // A copy that reaches the end of the text goes on with itself.
  const std::span<const Token> period = tokens.subspan(match_.source);
  std::vector<Token> drafts(count);
  for (int i = 0; i < count; ++i) drafts[i] = period[i % period.size()];
  return drafts;
}

}  // namespace abyssal
