#include "engine/speculation.h"

#include <algorithm>
#include <utility>

#include "core/stopwatch.h"

namespace abyssal {

static_assert(1 + std::max(kMaxDrafts, kMaxLookups) <= kMaxDecodeRows,
              "drafts must not change a bit of the logits");

Speculation::Speculation(ModelRunner& runner, Scheduler& scheduler, const Generations& generations)
    : runner_(runner), scheduler_(scheduler), generations_(generations) {
  const Drafter* drafter = runner.drafter();
  if (runner.info().lookup_tokens > 0)
    tuner_.emplace(runner.info().draft_tokens, drafter != nullptr && drafter->drafts_at_once());
}

void Speculation::draft(const Scheduler::Step& step, const EventsBySegment& by_segment,
                        double seconds) {
  if (tuner_) inform_tuner(step, by_segment, seconds);
  const std::vector<Order> orders = plan(step, by_segment);
  if (runner_.drafter() != nullptr) {
    const double drafting = seconds_taken([&] { run_layer(step, by_segment, orders); });
    const int drafts = std::ranges::max(orders, {}, &Order::from_layer).from_layer;
    if (tuner_ && step.only_decodes && drafts > 0) tuner_->record_drafting(drafts, drafting);
  }
  for (size_t index = 0; index < orders.size(); ++index) {
    if (orders[index].looked_up == 0) continue;
    const RequestId id = step.requests[index];
    scheduler_.add_drafts(
        id, guessers_.at(id).lookup.drafts(scheduler_.tokens(id), orders[index].looked_up));
  }
}

void Speculation::inform_tuner(const Scheduler::Step& step, const EventsBySegment& by_segment,
                               double seconds) {
  for (const std::vector<Event>& events : by_segment) {
    if (events.empty() || !events.back().token) continue;
    Guesser& guesser = guessers_[events[0].request];
    if (const std::optional<Token> guess = std::exchange(guesser.unchecked, {}))
      tuner_->record_verdict(0, guess == events[0].token);
    for (const Event& event : events) {
      if (event.draft > 0 && !guesser.looked_up)
        tuner_->record_verdict(event.draft - 1, event.draft_accepted);
    }
  }
  if (!step.only_decodes) return;
  const auto sequences = static_cast<int>(step.requests.size());
  tuner_->record_step(sequences, static_cast<double>(step.batch.rows()) / sequences - 1, seconds);
}

std::vector<Speculation::Order> Speculation::plan(const Scheduler::Step& step,
                                                  const EventsBySegment& by_segment) {
  const auto goes_on = [](const std::vector<Event>& events) {
    return !events.empty() && events.back().finish_reason == FinishReason::kNone;
  };
  const auto sequences = static_cast<int>(std::ranges::count_if(by_segment, goes_on));
  std::vector<Order> orders(by_segment.size());
  if (sequences == 0) return orders;

  DraftTuner::Choice layer{runner_.info().draft_tokens};
  if (tuner_) tuner_->prepare(sequences);
  if (tuner_ && layer.drafts > 0) layer = tuner_->choose_from_layer();
  const bool tries_layer =
      tuner_ && runner_.drafter() != nullptr && layer.drafts == 0 && tuner_->lacks_verdicts();
  int spare_rows = runner_.draft_rows() - sequences * layer.drafts;

  for (size_t index = 0; index < orders.size(); ++index) {
    if (!goes_on(by_segment[index])) continue;
    const RequestId id = step.requests[index];
    const std::span<const Token> tokens = scheduler_.tokens(id);
    const int useful = generations_.at(id).tokens_left(tokens.size()) - 1;
    if (tuner_) {
      Guesser& guesser = guessers_[id];
      guesser.lookup.follow(tokens);
      const auto chances = guesser.lookup.chances();
      const DraftTuner::Choice lookup = tuner_->choose(
          std::span(chances).first(std::min(kMaxLookups, layer.drafts + spare_rows)));
      guesser.looked_up = lookup.gain > layer.gain;
      if (guesser.looked_up) {
        orders[index].looked_up =
            scheduler_.make_room_for_drafts(id, std::min(lookup.drafts, useful));
        spare_rows += layer.drafts - orders[index].looked_up;
        continue;
      }
    }
    const int wanted = std::min(tries_layer ? 1 : layer.drafts, useful);
    if (wanted <= 0) continue;
    const int least = runner_.drafter()->least_room();
    const int room = scheduler_.make_room_for_drafts(id, std::max(wanted, least));
    orders[index] = {.from_layer = room < least ? 0 : std::min(wanted, room),
                     .is_checked = !tries_layer};
  }
  return orders;
}

// Its caches take in every row that stood, whether or not it is to draft.
void Speculation::run_layer(const Scheduler::Step& step, const EventsBySegment& by_segment,
                            std::span<const Order> orders) {
  std::vector<DraftJob> jobs;
  std::vector<size_t> segments;  // Of each job.
  for (size_t index = 0; index < orders.size(); ++index) {
    const RequestId id = step.requests[index];
    if (!generations_.contains(id)) continue;
    const std::span<const Token> tokens = scheduler_.tokens(id);
    Segment accepted = step.batch.segments[index];
    if (!by_segment[index].empty())
      accepted.rows = static_cast<int>(tokens.size()) - 1 - accepted.cached;
    accepted.pages = scheduler_.pages(id);  // The drafts may have taken another.
    accepted.sliding_pages = scheduler_.sliding_pages(id);
    jobs.push_back({accepted, tokens.first(accepted.length() + 1), orders[index].from_layer});
    segments.push_back(index);
  }

  const auto generation = [&](int job) -> const Generation& {
    return generations_.at(step.requests[segments[job]]);
  };
  const auto draw = [&](int job) {
    return generation(job).draw_after(jobs[job].tokens.size() + jobs[job].drafts.size());
  };
  const auto take = [&](int job, Logits& logits) {
    std::vector<Token> tokens(jobs[job].tokens.begin(), jobs[job].tokens.end());
    tokens.insert(tokens.end(), jobs[job].drafts.begin(), jobs[job].drafts.end());
    jobs[job].drafts.push_back(generation(job).choose_draft(tokens, logits));
  };
  runner_.drafter()->propose(jobs, {take, draw});

  for (size_t job = 0; job < jobs.size(); ++job) {
    const RequestId id = step.requests[segments[job]];
    if (jobs[job].drafts.empty()) continue;
    if (orders[segments[job]].is_checked) {
      scheduler_.add_drafts(id, jobs[job].drafts);
    } else {
      guessers_.at(id).unchecked = jobs[job].drafts[0];
    }
  }
}

}  // namespace abyssal
