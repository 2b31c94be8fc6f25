#pragma once

#include <unordered_map>

#include "engine/draft_tuner.h"
#include "engine/generation.h"
#include "engine/model_runner.h"
#include "engine/scheduler.h"

namespace abyssal {

// Advances the requests by steps: run the model, sample, and draft for the next.
//
// Every token is sampled from the model's own logits, with a random number that depends only on its
// position. A draft stands if it is that very token, and then its row gives the logits for one
// more. So drafting changes no output, greedy or sampled.
class EngineCore {
 public:
  // With `tunes_drafts`, the runner's draft_tokens is only the most that a step may use.
  EngineCore(ModelRunner& runner, bool tunes_drafts);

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
  using EventsBySegment = std::vector<std::vector<Event>>;

  std::vector<Event> carry_out(const Scheduler::Step& step);
  EventsBySegment run_and_sample(const Scheduler::Step& step);
  void inform_tuner(const Scheduler::Step& step, const EventsBySegment& by_segment, double seconds);
  void draft(const Scheduler::Step& step, const EventsBySegment& by_segment);

  ModelRunner& runner_;
  Scheduler scheduler_;
  std::optional<DraftTuner> tuner_;
  std::unordered_map<RequestId, Generation> generations_;
  std::vector<Event> undelivered_;  // The errors of requests whose step threw.
  RequestId next_id_ = 0;
  double drafting_seconds_ = 0;  // For the step to come; 0 if that followed a prompt's chunk.
};

}  // namespace abyssal
