#include "engine/stepper.h"

#include <algorithm>

#include "core/stopwatch.h"

namespace abyssal {
namespace {

bool only_decodes(const Scheduler::Step& step) {
  return std::ssize(step.batch.output_rows) == step.batch.rows();
}

}  // namespace

Stepper::Stepper(Runner& runner, bool tunes_drafts)
    : runner_(runner),
      scheduler_(runner.pages(), runner.info().prefill_chunk, runner.info().max_sequences) {
  if (tunes_drafts) tuner_.emplace();
}

RequestId Stepper::submit(Request request) {
  generations_.try_emplace(next_id_, request, runner_.info());
  scheduler_.add(next_id_, std::move(request.prompt));
  return next_id_++;
}

void Stepper::cancel(RequestId id) {
  if (generations_.erase(id) > 0) scheduler_.remove(id);
}

std::vector<Event> Stepper::step() {
  if (idle()) return {};
  const Scheduler::Step step = scheduler_.schedule();
  std::vector<std::vector<Event>> by_segment;
  const double seconds = seconds_taken([&] { by_segment = sample(step); });

  std::vector<Event> events;
  for (const std::vector<Event>& own : by_segment) {
    if (own.empty()) continue;
    if (const Event& last = own.back(); last.finish_reason == FinishReason::kNone) {
      scheduler_.append(last.request, *last.token, static_cast<int>(own.size()) - 1);
    } else {
      cancel(last.request);
    }
    events.insert(events.end(), own.begin(), own.end());
  }
  if (runner_.drafter() == nullptr) return events;

  if (tuner_) inform_tuner(step, events, seconds);
  drafting_seconds_ = seconds_taken([&] { draft(step); });
  if (!only_decodes(step)) drafting_seconds_ = 0;
  return events;
}

// The events of each segment: one for every draft that stands, and one more unless those end it.
std::vector<std::vector<Event>> Stepper::sample(const Scheduler::Step& step) {
  std::vector<std::vector<Event>> by_segment(step.requests.size());
  size_t index = 0;
  runner_.run(step.batch, [&](int output, std::span<const float> logits) {
    const std::span segments(step.batch.segments);
    const int row = step.batch.output_rows[output];
    while (row >= segments[index].first_row + segments[index].rows) ++index;
    std::vector<Event>& events = by_segment[index];
    if (!events.empty() &&
        (!events.back().draft_accepted || events.back().finish_reason != FinishReason::kNone)) {
      return;
    }

    const RequestId id = step.requests[index];
    const std::span<const Token> tokens = scheduler_.tokens(id);
    const size_t known = segments[index].cached + row - segments[index].first_row + 1;
    Event event = generations_.at(id).next_event(id, tokens.first(known), logits);
    if (known < tokens.size() && event.token) {
      event.draft = static_cast<int>(events.size()) + 1;
      event.draft_accepted = event.token == tokens[known];
    }
    events.push_back(std::move(event));
  });
  return by_segment;
}

void Stepper::inform_tuner(const Scheduler::Step& step, std::span<const Event> events,
                           double seconds) {
  for (const Event& event : events) {
    if (event.draft > 0) tuner_->record_verdict(event.draft - 1, event.draft_accepted);
  }
  const auto [fewest, most] = std::ranges::minmax(step.batch.segments, {}, &Segment::rows);
  if (only_decodes(step) && fewest.rows == most.rows && drafting_seconds_ > 0) {
    tuner_->record_cost(static_cast<int>(step.requests.size()), most.rows - 1,
                        drafting_seconds_ + seconds);
  }
}

void Stepper::draft(const Scheduler::Step& step) {
  const int count =
      tuner_ ? tuner_->choose(static_cast<int>(step.requests.size())) : runner_.info().draft_tokens;
  std::vector<DraftJob> jobs;
  std::vector<RequestId> ids;
  for (size_t index = 0; index < step.requests.size(); ++index) {
    const RequestId id = step.requests[index];
    if (!generations_.contains(id)) continue;
    const std::span<const Token> tokens = scheduler_.tokens(id);
    Segment stood = step.batch.segments[index];
    const bool sampled =
        std::ranges::binary_search(step.batch.output_rows, stood.first_row + stood.rows - 1);
    int wanted = 0;
    if (sampled) {
      stood.rows = static_cast<int>(tokens.size()) - 1 - stood.cached;
      const int useful = generations_.at(id).tokens_left(tokens.size()) - 1;
      wanted = scheduler_.make_room_for_drafts(id, std::min(count, useful));
    }
    jobs.push_back({stood, tokens.first(stood.length() + 1), wanted});
    ids.push_back(id);
  }

  // Only now, since a sequence may have several segments and its last may have taken a page.
  for (size_t job = 0; job < jobs.size(); ++job) jobs[job].stood.pages = scheduler_.pages(ids[job]);
  runner_.drafter()->follow(jobs, [&](size_t job, std::span<const float> logits) {
    std::vector<Token> tokens(jobs[job].tokens.begin(), jobs[job].tokens.end());
    tokens.insert(tokens.end(), jobs[job].drafts.begin(), jobs[job].drafts.end());
    return generations_.at(ids[job]).choose_draft(tokens, logits);
  });
  for (size_t job = 0; job < jobs.size(); ++job) scheduler_.add_drafts(ids[job], jobs[job].drafts);
}

}  // namespace abyssal
