#pragma once

#include <optional>
#include <span>

#include "abyssal/request.h"
#include "backend/specs.h"

namespace abyssal {

// log(sum(exp(logits))).
double log_sum_exp(std::span<const float> logits);

// The `count` likeliest tokens. Ties go to the lowest id, here and in sampling.
std::vector<TokenLogprob> best_logprobs(std::span<const float> logits, double log_total, int count);

// Picks one request's tokens. Each draw depends only on the seed and the position.
class Sampler {
 public:
  // Throws if a setting is out of range.
  Sampler(const Sampling& asked, const Sampling& defaults);

  // `logits` must be finite. `tokens` is the prompt and then what has been generated. `allowed` is
  // empty, or as a Constraint leaves it with a bit still set.
  Token sample(std::span<const float> logits, std::span<const Token> tokens, size_t prompt_size,
               std::span<const uint32_t> allowed = {}) const;
  // For a device to sample by, unless a penalty or a bias changes the logits first.
  std::optional<SamplingParams> draw_at(size_t position) const;

 private:
  bool penalizes() const;
  std::vector<float> penalize(std::span<const float> logits, std::span<const Token> tokens,
                              size_t prompt_size) const;
  Token draw(std::span<const float> logits, uint64_t position) const;

  float temperature_;
  int top_k_;
  float top_p_;
  float min_p_;
  float repetition_penalty_;
  float presence_penalty_;
  float frequency_penalty_;
  uint64_t seed_;
  std::vector<std::pair<Token, float>> logit_bias_;
};

}  // namespace abyssal
