// What a request asks for, and what each row of logits makes of it.
#pragma once

#include "abyssal/info.h"
#include "engine/sampler.h"
#include "model/logits.h"

namespace abyssal {

constexpr const char* kNotFinite =
    "the model's logits are NaN or infinite, so its weights are probably damaged";

// Throws unless the tokens are in the vocabulary, and `spare` more would fit in the context.
void check_prompt(std::span<const Token> tokens, const ModelInfo& info, size_t spare);

// What a request needs once its tokens are with the scheduler.
class Generation {
 public:
  // Throws if the request can't be served.
  Generation(const Request& request, const ModelInfo& info);

  // Keeps the log-probability of the prompt's next token, if asked to. Returns false for logits
  // that aren't finite, of which next_event() makes an error.
  bool score(Token next, std::span<const float> logits);
  // `tokens` is the prompt and then what has been generated.
  Event next_event(RequestId id, std::span<const Token> tokens, Logits& logits);
  // With the random number that next_event() will use there, so that equal logits give a hit.
  Token choose_draft(std::span<const Token> tokens, Logits& logits) const;
  // Of the token that follows so many, if a device can make it.
  std::optional<SamplingParams> draw_after(size_t tokens) const;

  size_t prompt_size() const { return prompt_size_; }
  int tokens_left(size_t size) const { return static_cast<int>(final_size_ - size); }

 private:
  std::vector<uint32_t> allowed_after(std::span<const Token> tokens, size_t vocab) const;

  Sampler sampler_;
  Constraint constraint_;
  size_t prompt_size_;
  size_t final_size_ = 0;
  std::vector<Token> stop_tokens_;  // Sorted.
  std::optional<int> logprobs_;
  std::optional<int> prompt_logprobs_;
  std::vector<Logprobs> prompt_scores_;
};

}  // namespace abyssal
