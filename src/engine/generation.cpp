#include "engine/generation.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/error.h"
#include "core/numbers.h"

namespace abyssal {
namespace {

constexpr int kMaxLogprobs = 100;

void check_ids(std::span<const Token> tokens, const ModelInfo& info) {
  const int vocab = info.architecture.vocab_size;
  for (const Token token : tokens) {
    require(token >= 0 && token < vocab, "token id ", token, " is outside the vocabulary of 0 to ",
            vocab - 1);
  }
}

void check_count(const char* name, std::optional<int> count) {
  require(!count || (*count >= 0 && *count <= kMaxLogprobs), name, " must be from 0 to ",
          kMaxLogprobs, ", not ", count.value_or(0));
}

Logprobs logprobs_of(Token token, std::span<const float> logits, int best) {
  const double log_total = log_sum_exp(logits);
  return {{token, static_cast<float>(logits[token] - log_total)},
          best_logprobs(logits, log_total, best)};
}

// The cache can be larger than the model's limit, for batches.
size_t longest_sequence(const ModelInfo& info) {
  return std::min(info.max_context, info.architecture.max_positions);
}

}  // namespace

void check_prompt(std::span<const Token> tokens, const ModelInfo& info, size_t spare) {
  const bool by_option = info.max_context < info.architecture.max_positions;
  require(!tokens.empty(), "the prompt is empty");
  require(tokens.size() + spare <= longest_sequence(info), "the prompt has ", tokens.size(),
          spare > 0 ? " tokens, which leaves no room in a" : " tokens, more than the",
          " context of ", longest_sequence(info),
          by_option ? " (max_context)" : " (the config's max_position_embeddings)");
  check_ids(tokens, info);
}

Generation::Generation(const Request& request, const ModelInfo& info)
    : sampler_(request.sampling, info.default_sampling),
      constraint_(request.constraint),
      prompt_size_(request.prompt.size()),
      stop_tokens_(request.stop_token_ids),
      logprobs_(request.logprobs),
      prompt_logprobs_(request.prompt_logprobs) {
  check_prompt(request.prompt, info, 1);
  check_ids(stop_tokens_, info);
  for (const auto& [token, bias] : request.sampling.logit_bias) check_ids({&token, 1}, info);
  const int max_tokens = request.max_tokens.value_or(info.max_context);
  require(max_tokens >= 1, "max_tokens must be at least 1, not ", max_tokens);
  check_count("logprobs", logprobs_);
  check_count("prompt_logprobs", prompt_logprobs_);

  final_size_ = std::min(prompt_size_ + max_tokens, longest_sequence(info));
  if (!request.ignore_eos)
    stop_tokens_.insert(stop_tokens_.end(), info.stop_token_ids.begin(), info.stop_token_ids.end());
  std::ranges::sort(stop_tokens_);
}

bool Generation::score(Token next, std::span<const float> logits) {
  if (!std::isfinite(max_magnitude(logits))) return false;
  if (prompt_logprobs_) prompt_scores_.push_back(logprobs_of(next, logits, *prompt_logprobs_));
  return true;
}

std::vector<uint32_t> Generation::allowed_after(std::span<const Token> tokens, size_t vocab) const {
  if (!constraint_) return {};
  std::vector<uint32_t> allowed(ceil_div(vocab, 32), UINT32_MAX);
  constraint_(tokens.subspan(prompt_size_), allowed);
  allowed.back() &= UINT32_MAX >> (32 * allowed.size() - vocab);
  require(std::ranges::max(allowed) > 0, "the constraint allows no token");
  return allowed;
}

std::optional<SamplingParams> Generation::draw_after(size_t tokens) const {
  return constraint_ || tokens < prompt_size_ ? std::nullopt : sampler_.draw_at(tokens);
}

Event Generation::next_event(RequestId id, std::span<const Token> tokens, Logits& logits) {
  Event event;
  event.request = id;
  const std::optional<Token> drawn = logits.drawn();
  const std::span<const float> values = drawn ? std::span<const float>() : logits.values();
  std::vector<uint32_t> allowed;
  const bool is_finite = std::isfinite(max_magnitude(values));
  try {
    require(is_finite, kNotFinite);
    allowed = allowed_after(tokens, values.size());
  } catch (const std::exception& failure) {
    event.finish_reason = FinishReason::kError;
    event.error = failure.what();
    event.constraint_failed = is_finite;
    return event;
  }
  const Token token = drawn ? *drawn : sampler_.sample(values, tokens, prompt_size_, allowed);
  event.token = token;
  event.prompt_logprobs = std::exchange(prompt_scores_, {});
  if (logprobs_) event.logprobs = logprobs_of(token, logits.values(), *logprobs_);
  if (std::ranges::binary_search(stop_tokens_, token)) {
    event.finish_reason = FinishReason::kStop;
  } else if (tokens.size() + 1 == final_size_) {
    event.finish_reason = FinishReason::kLength;
  }
  return event;
}

Token Generation::choose_draft(std::span<const Token> tokens, Logits& logits) const {
  if (const std::optional<Token> drawn = logits.drawn()) return *drawn;
  const std::span<const float> values = logits.values();
  // Any token will do for a guess, so a damaged drafter fails no request.
  return std::isfinite(max_magnitude(values)) ? sampler_.sample(values, tokens, prompt_size_) : 0;
}

}  // namespace abyssal
