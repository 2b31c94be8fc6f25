#pragma once

#include <functional>
#include <span>
#include <vector>

#include "backend/batch.h"

namespace abyssal {

constexpr int kMaxDrafts = 3;
static_assert(1 + kMaxDrafts <= kMaxDecodeRows, "drafts must not change a bit of the logits");

// One segment of the step that has just run.
struct DraftJob {
  Segment stood;  // Its rows, less those of rejected drafts. The pages have room for `wanted`.
  std::span<const Token> tokens;  // All that are known, which is one more than stood.length().
  int wanted = 0;
  std::vector<Token> drafts = {};
};

// Guesses the tokens to come. The model checks every guess, so a bad one costs only time.
class Drafter {
 public:
  // Picks a job's next draft as its request's sampler would.
  using Choose = std::function<Token(size_t job, std::span<const float> logits)>;

  virtual ~Drafter() = default;

  // Follows every step, those inside a prompt too, and adds up to `wanted` drafts to each job.
  virtual void follow(std::span<DraftJob> jobs, const Choose& choose) = 0;
};

}  // namespace abyssal
