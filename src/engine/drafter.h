#pragma once

#include <span>
#include <vector>

#include "backend/batch.h"
#include "engine/shortlist.h"
#include "model/logits.h"

namespace abyssal {

// One segment of the step that has just run.
struct DraftJob {
  Segment accepted;  // Its rows, less those of rejected drafts. The pages have room for `wanted`.
  std::span<const Token> tokens;  // All that are known, which is one more than accepted.length().
  int wanted = 0;
  std::vector<Token> drafts = {};

  Token latest() const { return drafts.empty() ? tokens.back() : drafts.back(); }
};

// What the output head costs, and so how much of it a draft had better read.
struct HeadShare {
  // Several sequences share one reading of the head, and none's drafts may show another's tokens.
  std::vector<int32_t> shortlist(std::span<const DraftJob> jobs) const {
    if (jobs.size() != 1 || jobs[0].wanted == 0) return {};
    return shortlist_for(jobs[0].tokens, vocab_size, of_bytes_read);
  }

  int vocab_size;
  double of_bytes_read;  // By one token.
};

// Speculative decoding: guesses the tokens to come. The model checks every guess, so a bad one
// costs only time.
class Drafter {
 public:
  virtual ~Drafter() = default;

  // The pages of a job that wants any draft need room for at least so many.
  virtual int least_room() const { return 0; }
  virtual bool drafts_at_once() const { return false; }  // In one pass, however many are wanted.

  // Follows every step, those inside a prompt too, and offers logits for each draft `wanted`.
  // The reader is given a job's index, and must append the draft that it picks to that job.
  virtual void propose(std::span<DraftJob> jobs, const LogitsReader& reader) = 0;
};

}  // namespace abyssal
