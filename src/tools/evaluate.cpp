#include "abyssal/evaluate.h"

#include <algorithm>
#include <cmath>

#include "core/error.h"
#include "engine/sampler.h"

namespace abyssal {
namespace {

struct Totals {
  int64_t tokens = 0;
  double surprise = 0;
  double reference_surprise = 0;
  double divergence = 0;
  int64_t agreements = 0;

  // `reference` may be empty.
  void add(std::span<const float> logits, std::span<const float> reference, Token next) {
    const double log_total = log_sum_exp(logits);
    ++tokens;
    surprise += log_total - logits[next];
    if (reference.empty()) return;

    const double reference_log_total = log_sum_exp(reference);
    reference_surprise += reference_log_total - reference[next];
    for (size_t i = 0; i < logits.size(); ++i) {
      const double logprob = reference[i] - reference_log_total;
      divergence += std::exp(logprob) * (logprob - (logits[i] - log_total));
    }
    const auto best = [](std::span<const float> row) {
      return std::ranges::max_element(row) - row.begin();
    };
    agreements += best(logits) == best(reference) ? 1 : 0;
  }
};

}  // namespace

Evaluation evaluate(Engine& engine, std::span<const Token> text, const EvaluationOptions& options,
                    const Progress& progress) {
  const size_t vocab = engine.info().architecture.vocab_size;
  const size_t lead = options.bos ? 1 : 0;
  require(options.window >= 2, "window must be at least 2, not ", options.window);
  require(lead + text.size() >= 2, "the text is too short to score");
  if (options.reference != nullptr) {
    const size_t theirs = options.reference->info().architecture.vocab_size;
    require(theirs == vocab, "the reference model's vocabulary has ", theirs, " tokens, not ",
            vocab);
  }

  Totals totals;
  for (size_t done = 0; done < text.size();) {
    const std::span<const Token> piece =
        text.subspan(done, std::min(options.window - lead, text.size() - done));
    std::vector<Token> window(lead, options.bos.value_or(0));
    window.insert(window.end(), piece.begin(), piece.end());
    const std::vector<float> logits = engine.logits(window);
    const std::vector<float> reference =
        options.reference != nullptr ? options.reference->logits(window) : std::vector<float>();
    for (size_t i = 0; i + 1 < window.size(); ++i) {
      const auto row = [&](std::span<const float> all) {
        return all.empty() ? all : all.subspan(i * vocab, vocab);
      };
      totals.add(row(logits), row(reference), window[i + 1]);
    }
    done += piece.size();
    if (progress) progress(static_cast<int64_t>(done), std::ssize(text));
  }

  const auto count = static_cast<double>(totals.tokens);
  Evaluation evaluation{totals.tokens, std::exp(totals.surprise / count), {}};
  if (options.reference != nullptr) {
    evaluation.comparison = {std::exp(totals.reference_surprise / count), totals.divergence / count,
                             static_cast<double>(totals.agreements) / count};
  }
  return evaluation;
}

}  // namespace abyssal
