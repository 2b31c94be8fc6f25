#pragma once

#include <span>
#include <vector>

#include "backend/batch.h"
#include "model/logits.h"

namespace abyssal {

// One segment of the step that has just run.
struct DraftJob {
  Segment accepted;  // Its rows, less those of rejected drafts. The pages have room for `wanted`.
  std::span<const Token> tokens;  // All that are known, which is one more than accepted.length().
  int wanted = 0;
  std::vector<Token> drafts = {};
};

// Speculative decoding: guesses the tokens to come. The model checks every guess, so a bad one
// costs only time.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // Follows every step, those inside a prompt too, and offers logits for each draft `wanted`.
  // The reader is given a job's index, and must append the draft that it picks to that job.
  virtual void propose(std::span<DraftJob> jobs, const LogitsReader& reader) = 0;
};

}  // namespace abyssal
