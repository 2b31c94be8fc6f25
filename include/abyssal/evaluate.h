#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "abyssal/engine.h"

namespace abyssal {

struct Comparison {
  double reference_perplexity = 0;
  double kl_divergence = 0;   ///< Mean of KL(reference || model), in nats.
  double top1_agreement = 0;  ///< The fraction of positions where both rank the same token first.
};

struct Evaluation {
  int64_t scored_tokens = 0;
  double perplexity = 0;
  std::optional<Comparison> comparison;
};

struct EvaluationOptions {
  int window = 512;             ///< The text is scored in separate windows of this many tokens.
  std::optional<Token> bos;     ///< If set, every window starts with it.
  Engine* reference = nullptr;  ///< The same model at higher precision.
};

/// Scores every token but the first of each window. `progress` counts tokens.
Evaluation evaluate(Engine& engine, std::span<const Token> text,
                    const EvaluationOptions& options = {}, const Progress& progress = {});

}  // namespace abyssal
