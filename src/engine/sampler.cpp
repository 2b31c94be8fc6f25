#include "engine/sampler.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "core/error.h"
#include "core/random.h"
#include "engine/logit_passes.h"

namespace abyssal {
namespace {

struct Candidate {
  Token token;
  float logit;
  double weight;
};

bool likelier(const Candidate& a, const Candidate& b) {
  return a.logit > b.logit || (a.logit == b.logit && a.token < b.token);
}

double total_weight(const std::vector<Candidate>& candidates) {
  double total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// The best `count` tokens and a few more, by id. There are k tokens as good as the kth best block's
// peak, so no block below that is read.
std::vector<Candidate> contenders(std::span<const float> logits, std::span<const float> peaks,
                                  int count, float temperature) {
  float least = std::numeric_limits<float>::lowest();
  if (count < std::ssize(peaks)) {
    std::vector<float> ranked(peaks.begin(), peaks.end());
    std::ranges::nth_element(ranked, ranked.begin() + count, std::greater());
    least = ranked[count];
  }
  std::vector<Token> tokens;
  std::vector<float> kept;
  for (size_t block = 0; block < peaks.size(); ++block) {
    if (peaks[block] < least) continue;
    const size_t end = std::min((block + 1) * kLogitBlock, logits.size());
    for (size_t token = block * kLogitBlock; token < end; ++token) {
      if (logits[token] < least) continue;
      tokens.push_back(static_cast<Token>(token));
      kept.push_back(logits[token]);
    }
  }
  const std::vector<float> weights = softmax_weights(kept, std::ranges::max(peaks), temperature);
  std::vector<Candidate> candidates;
  for (size_t i = 0; i < tokens.size(); ++i) {
    if (weights[i] > 0) candidates.push_back({tokens[i], kept[i], weights[i]});
  }
  return candidates;
}

void keep_best(std::vector<Candidate>& candidates, int count) {
  if (count >= std::ssize(candidates)) return;
  std::partial_sort(candidates.begin(), candidates.begin() + count, candidates.end(), likelier);
  candidates.resize(count);
}

// Keeps the fewest tokens that hold the `missing` weight, sorting little more than those.
void keep_nucleus(std::vector<Candidate>& candidates, double missing) {
  const auto begin = candidates.begin();
  for (int64_t kept = 0, sorted = 0; kept < std::ssize(candidates);) {
    if (kept == sorted) {
      sorted = std::min(8 * sorted + 64, std::ssize(candidates));
      std::partial_sort(begin + kept, begin + sorted, candidates.end(), likelier);
    }
    missing -= candidates[kept++].weight;
    if (missing <= 0) candidates.resize(kept);
  }
}

template <typename T>
T setting(const char* name, std::optional<T> asked, T fallback, T least, T most) {
  const T value = asked.value_or(fallback);
  require(value >= least && value <= most, name, " must be from ", least, " to ", most, ", not ",
          value);
  return value;
}

uint64_t fresh_seed() {
  std::random_device device;
  return uint64_t{device()} << 32 | device();
}

}  // namespace

double log_sum_exp(std::span<const float> logits) {
  const float largest = std::ranges::max(block_peaks(logits));
  return largest + std::log(total_from(softmax_weights(logits, largest, 1), 0));
}

std::vector<TokenLogprob> best_logprobs(std::span<const float> logits, double log_total,
                                        int count) {
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<TokenLogprob> best(std::min<size_t>(count, order.size()));
  std::partial_sort(order.begin(), order.begin() + std::ssize(best), order.end(),
                    [&](Token a, Token b) {
                      return likelier({a, logits[a], 0}, {b, logits[b], 0});
                    });
  for (size_t i = 0; i < best.size(); ++i)
    best[i] = {order[i], static_cast<float>(logits[order[i]] - log_total)};
  return best;
}

Sampler::Sampler(const Sampling& asked, const Sampling& defaults)
    : temperature_(setting<float>("temperature", asked.temperature,
                                  defaults.temperature.value_or(0), 0, 1e6)),
      top_k_(setting("top_k", asked.top_k, defaults.top_k.value_or(0), 0, INT32_MAX)),
      top_p_(setting<float>("top_p", asked.top_p, defaults.top_p.value_or(1), 0, 1)),
      min_p_(setting<float>("min_p", asked.min_p, defaults.min_p.value_or(0), 0, 1)),
      repetition_penalty_(setting<float>("repetition_penalty", asked.repetition_penalty,
                                         defaults.repetition_penalty.value_or(1), 1e-6, 1e6)),
      presence_penalty_(setting<float>("presence_penalty", asked.presence_penalty, 0, -1e6, 1e6)),
      frequency_penalty_(
          setting<float>("frequency_penalty", asked.frequency_penalty, 0, -1e6, 1e6)),
      seed_(asked.seed ? *asked.seed : fresh_seed()),
      logit_bias_(asked.logit_bias) {
  for (const auto& [token, bias] : logit_bias_) setting<float>("a logit_bias", bias, 0, -1e6, 1e6);
}

bool Sampler::penalizes() const {
  return repetition_penalty_ != 1 || presence_penalty_ != 0 || frequency_penalty_ != 0;
}

std::optional<SamplingParams> Sampler::draw_at(size_t position) const {
  if (penalizes() || !logit_bias_.empty()) return {};
  return SamplingParams{temperature_, top_k_, top_p_, min_p_, random_unit(seed_, position)};
}

Token Sampler::sample(std::span<const float> logits, std::span<const Token> tokens,
                      size_t prompt_size, std::span<const uint32_t> allowed) const {
  const bool plain = !penalizes();
  if (plain && logit_bias_.empty() && allowed.empty()) return draw(logits, tokens.size());

  std::vector<float> changed =
      plain ? std::vector(logits.begin(), logits.end()) : penalize(logits, tokens, prompt_size);
  for (const auto& [token, bias] : logit_bias_) changed[token] += bias;
  if (!allowed.empty()) rule_out(changed, allowed);
  return draw(changed, tokens.size());
}

std::vector<float> Sampler::penalize(std::span<const float> logits, std::span<const Token> tokens,
                                     size_t prompt_size) const {
  constexpr float kLargest = std::numeric_limits<float>::max() / 2;  // Clear of tokens ruled out.
  std::vector<float> result(logits.begin(), logits.end());
  for (const Token token : tokens) {
    const float logit = logits[token];
    result[token] = std::clamp(
        logit > 0 ? logit / repetition_penalty_ : logit * repetition_penalty_, -kLargest, kLargest);
  }
  std::vector<bool> seen(logits.size());
  for (const Token token : tokens.subspan(prompt_size)) {
    result[token] -= frequency_penalty_ + (seen[token] ? 0 : presence_penalty_);
    seen[token] = true;
  }
  return result;
}

Token Sampler::draw(std::span<const float> logits, uint64_t position) const {
  const std::vector<float> peaks = block_peaks(logits);
  const auto peak = std::ranges::max_element(peaks);
  const float best = *peak;
  if (temperature_ == 0) {
    const auto block = logits.begin() + (peak - peaks.begin()) * kLogitBlock;
    return static_cast<Token>(std::find(block, logits.end(), best) - logits.begin());
  }

  const double point = random_unit(seed_, position);
  std::vector<Candidate> candidates;
  if (top_k_ > 0) {
    candidates = contenders(logits, peaks, top_k_, temperature_);
    keep_best(candidates, top_k_);
    if (top_p_ < 1) keep_nucleus(candidates, top_p_ * total_weight(candidates));
  } else {
    const std::vector<float> weights = softmax_weights(logits, best, temperature_);
    if (top_p_ == 1) return find_by_weight(weights, min_p_, point);
    // All tokens this light weigh less together than what the nucleus leaves out.
    const double total = total_from(weights, 0);
    const auto least =
        static_cast<float>((1 - top_p_) * total / static_cast<double>(2 * weights.size()));
    for (Token token = 0; token < std::ssize(logits); ++token) {
      if (weights[token] >= least && weights[token] > 0)
        candidates.push_back({token, logits[token], weights[token]});
    }
    keep_nucleus(candidates, top_p_ * total);
  }

  std::erase_if(candidates, [&](const Candidate& candidate) { return candidate.weight < min_p_; });
  double left = point * total_weight(candidates);
  for (const Candidate& candidate : candidates) {
    left -= candidate.weight;
    if (left < 0) return candidate.token;
  }
  return candidates.back().token;
}

}  // namespace abyssal
