#pragma once

#include <unordered_map>

#include "engine/draft_tuner.h"
#include "engine/generation.h"
#include "engine/lookup.h"
#include "engine/model_runner.h"
#include "engine/scheduler.h"

namespace abyssal {

// Gives each sequence the drafts for its next step: the draft layer's, a lookup's, or none.
class Speculation {
 public:
  using Generations = std::unordered_map<RequestId, Generation>;
  using EventsBySegment = std::vector<std::vector<Event>>;

  Speculation(ModelRunner& runner, Scheduler& scheduler, const Generations& generations);

  // Follows every step, once its tokens are appended. `seconds` is what it took.
  void draft(const Scheduler::Step& step, const EventsBySegment& by_segment, double seconds);
  void forget(RequestId id) { guessers_.erase(id); }

 private:
  struct Guesser {
    Lookup lookup;
    bool looked_up = false;               // Its last drafts.
    std::optional<Token> unchecked = {};  // The layer's guess at its next token, which got no row.
  };

  // What one segment's sequence is to get.
  struct Order {
    int from_layer = 0;
    int looked_up = 0;
    bool is_checked = true;
  };

  void inform_tuner(const Scheduler::Step& step, const EventsBySegment& by_segment, double seconds);
  std::vector<Order> plan(const Scheduler::Step& step, const EventsBySegment& by_segment);
  void run_layer(const Scheduler::Step& step, const EventsBySegment& by_segment,
                 std::span<const Order> orders);

  ModelRunner& runner_;
  Scheduler& scheduler_;
  const Generations& generations_;
  std::optional<DraftTuner> tuner_;  // None if the count is fixed.
  std::unordered_map<RequestId, Guesser> guessers_;
};

}  // namespace abyssal
