#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace abyssal {

using Token = int32_t;
using RequestId = int64_t;

/// Applied in this order: penalties, biases, the constraint, temperature, top-k, top-p, min-p. An
/// unset field takes the checkpoint's value from generation_config.json, or else has no effect.
struct Sampling {
  std::optional<float> temperature;  ///< 0 is greedy, as is unset if the checkpoint doesn't sample.
  std::optional<int> top_k;          ///< 0 keeps every token.
  std::optional<float> top_p;
  std::optional<float> min_p;
  std::optional<float> repetition_penalty;  ///< Scales the logits of prompt and generated tokens.
  float presence_penalty = 0;               ///< Subtracted once from tokens generated so far.
  float frequency_penalty = 0;              ///< Subtracted for each time a token was generated.
  std::optional<uint64_t> seed;             ///< Unset: a fresh one.
  std::vector<std::pair<Token, float>> logit_bias = {};  ///< Added to those tokens' logits.
};

/// Rules tokens out, as a grammar does. Token t is bit t % 32 of `allowed[t / 32]`, and all start
/// set. It is called once before each token, never with a draft, and from within `Engine::step`, so
/// it must not use the engine. A `std::exception` from it ends only its own request.
using Constraint =
    std::function<void(std::span<const Token> generated, std::span<uint32_t> allowed)>;

struct Request {
  std::vector<Token> prompt;
  std::optional<int> max_tokens;  ///< Unset: until the model stops or the context is full.
  Sampling sampling;
  bool ignore_eos = false;            ///< Go on past the checkpoint's stop ids.
  std::vector<Token> stop_token_ids;  ///< More stop ids, which `ignore_eos` leaves in force.
  std::optional<int> logprobs;        ///< Report log-probabilities, with this many (0 to 100) best.
  /// The same for the prompt's own tokens. Such a request takes nothing from the prefix cache.
  std::optional<int> prompt_logprobs = {};
  Constraint constraint = {};
  /// Only requests with the same salt share cached prefixes, so no other can tell what was asked.
  std::string cache_salt = {};
};

enum class FinishReason {
  kNone,    ///< Still running.
  kStop,    ///< The last token is a stop id.
  kLength,  ///< `max_tokens` or the context was reached.
  kError,   ///< The logits were not finite, or the constraint failed. No token comes with this.
};

struct TokenLogprob {
  Token token = 0;
  float logprob = 0;
};

/// From the model's own distribution, before penalties, biases, constraints and temperature.
struct Logprobs {
  TokenLogprob chosen;
  std::vector<TokenLogprob> best;  ///< Likeliest first.
};

/// One token of one request. With drafting, a step can give a request several, in order.
struct Event {
  RequestId request = 0;
  std::optional<Token> token;
  std::optional<Logprobs> logprobs;
  FinishReason finish_reason = FinishReason::kNone;
  std::string error;  ///< The cause of `FinishReason::kError`.
  int draft = 0;      ///< If a draft stood for this token: its place in the step, from 1.
  bool draft_accepted = false;
  /// With a request's first token: how much of its prompt came from the prefix cache.
  int cached_tokens = 0;
  /// With a request's first token, if asked for: one for each token of the prompt but the first.
  std::vector<Logprobs> prompt_logprobs = {};
  bool constraint_failed = false;  ///< The error is the request's own, and not the model's.
};

/// A draft is checked only if those before it in its step were accepted.
struct DraftCount {
  int checked = 0;
  int accepted = 0;
};

struct Completion {
  std::vector<Token> token_ids;    ///< The new tokens, with the stop id if one ended them.
  std::vector<Logprobs> logprobs;  ///< One for each token, if asked for.
  FinishReason finish_reason = FinishReason::kNone;
  std::vector<DraftCount> drafts = {};  ///< By place in the step.
  int cached_tokens = 0;                ///< As in `Event`.
  std::vector<Logprobs> prompt_logprobs = {};
};

}  // namespace abyssal
