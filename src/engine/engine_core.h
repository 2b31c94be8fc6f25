#pragma once

#include "engine/speculation.h"

namespace abyssal {

// Advances the requests by steps: run the model, sample, and draft for the next.
//
// Every token is sampled from the model's own logits, with a random number that depends only on its
// position. A draft stands if it is that very token, and then its row gives the logits for one
// more. So drafting changes no output, greedy or sampled.
class EngineCore {
 public:
  explicit EngineCore(ModelRunner& runner);

  RequestId submit(Request request);
  void cancel(RequestId id);
  void pause(RequestId id, bool keep) { scheduler_.pause(id, keep); }
  void resume(RequestId id) { scheduler_.resume(id); }
  void set_priority(RequestId id, int priority) { scheduler_.set_priority(id, priority); }
  std::vector<Event> step();

  bool idle() const { return scheduler_.empty() && undelivered_.empty(); }
  Occupancy occupancy() const { return scheduler_.occupancy(); }
  RequestId next_id() const { return next_id_; }
  // Frees every page for another use. The requests will recompute theirs.
  void release_cache() { scheduler_.preempt_all(); }

 private:
  using EventsBySegment = Speculation::EventsBySegment;

  std::vector<Event> carry_out(const Scheduler::Step& step);
  EventsBySegment run_and_sample(const Scheduler::Step& step);

  ModelRunner& runner_;
  Scheduler scheduler_;
  Speculation::Generations generations_;
  Speculation speculation_{runner_, scheduler_, generations_};
  std::vector<Event> undelivered_;  // The errors of requests whose step threw.
  RequestId next_id_ = 0;
};

}  // namespace abyssal
