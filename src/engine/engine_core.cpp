#include "engine/engine_core.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "core/stopwatch.h"

namespace abyssal {

EngineCore::EngineCore(ModelRunner& runner)
    : runner_(runner),
      scheduler_({runner.capacity().pages, runner.info().prefill_chunk, runner.info().max_sequences,
                  runner.info().prefix_cache, runner.caches_next_token(), runner.paging(),
                  runner.capacity().sliding_pages, runner.capacity().prompt_chunks}) {
  if (runner.disk_cache() != nullptr) scheduler_.use_disk(*runner.disk_cache());
}

RequestId EngineCore::submit(Request request) {
  generations_.try_emplace(next_id_, request, runner_.info());
  scheduler_.add(next_id_, std::move(request.prompt), request.prompt_logprobs.has_value(),
                 std::move(request.cache_salt));
  return next_id_++;
}

void EngineCore::cancel(RequestId id) {
  if (generations_.erase(id) > 0) scheduler_.remove(id);
  speculation_.forget(id);
  std::erase_if(undelivered_, [&](const Event& event) { return event.request == id; });
}

std::vector<Event> EngineCore::step() {
  if (idle() || !undelivered_.empty()) return std::exchange(undelivered_, {});
  const Scheduler::Step step = scheduler_.schedule();
  if (step.requests.empty()) {  // Paused requests hold what the others need, or all are being read.
    if (runner_.disk_cache() != nullptr) runner_.disk_cache()->await_restore();
    return {};
  }
  try {
    return carry_out(step);
  } catch (const std::exception& error) {
    // The scheduler counts their rows as cached, which they may not be.
    for (const RequestId id : step.requests) {
      cancel(id);
      undelivered_.push_back({id, {}, {}, FinishReason::kError, error.what()});
    }
    throw;
  }
}

std::vector<Event> EngineCore::carry_out(const Scheduler::Step& step) {
  EventsBySegment by_segment;
  const double seconds = seconds_taken([&] { by_segment = run_and_sample(step); });

  for (const std::vector<Event>& own : by_segment) {
    if (own.empty()) continue;
    if (const Event& last = own.back(); last.token) {
      scheduler_.append(last.request, *last.token, static_cast<int>(own.size()) - 1);
    } else {
      cancel(last.request);  // At once, so that nothing it wrote in this step is published.
    }
  }
  speculation_.draft(step, by_segment, seconds);
  // Finished sequences have stayed until now, so that their last pages can be reused too.
  scheduler_.publish();

  std::vector<Event> events;
  for (std::vector<Event>& own : by_segment) {
    if (!own.empty() && own.back().finish_reason != FinishReason::kNone) cancel(own.back().request);
    std::ranges::move(own, std::back_inserter(events));
  }
  return events;
}

// The events of each segment: one for every draft that stands, and one more unless those end it.
EngineCore::EventsBySegment EngineCore::run_and_sample(const Scheduler::Step& step) {
  EventsBySegment by_segment(step.requests.size());
  // An output row's segment, and how many tokens its logits follow.
  const auto place_of = [&](int output) {
    const std::span segments(step.batch.segments);
    const int row = step.batch.output_rows[output];
    const auto segment = std::ranges::upper_bound(segments, row, {}, &Segment::first_row) - 1;
    return std::pair<size_t, size_t>(segment - segments.begin(),
                                     segment->cached + row - segment->first_row + 1);
  };
  const auto draw = [&](int output) {
    const auto [index, known] = place_of(output);
    return generations_.at(step.requests[index]).draw_after(known);
  };

  std::optional<RequestId> done;  // Its remaining rows count for nothing.
  const auto take = [&](int output, Logits& logits) {
    const auto [index, known] = place_of(output);
    const RequestId id = step.requests[index];
    if (done == id) return;

    const std::span<const Token> tokens = scheduler_.tokens(id);
    Generation& generation = generations_.at(id);
    if (known < generation.prompt_size() && generation.score(tokens[known], logits.values()))
      return;

    std::vector<Event>& events = by_segment[index];
    Event event = generation.next_event(id, tokens.first(known), logits);
    if (known == generation.prompt_size()) event.cached_tokens = scheduler_.reused(id);
    if (known < tokens.size() && event.token) {
      event.draft = static_cast<int>(events.size()) + 1;
      event.draft_accepted = event.token == tokens[known];
    }
    if (!event.draft_accepted || event.finish_reason != FinishReason::kNone) done = id;
    events.push_back(std::move(event));
  };
  runner_.run(step.batch, {take, draw});
  return by_segment;
}

}  // namespace abyssal
