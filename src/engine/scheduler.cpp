#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/numbers.h"

namespace abyssal {

Scheduler::Scheduler(int pages, int chunk, int max_sequences)
    : chunk_(chunk), max_sequences_(max_sequences), free_pages_(pages) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

void Scheduler::add(RequestId id, std::vector<Token> prompt) {
  const auto size = static_cast<int>(prompt.size());
  sequences_.push_back({id, std::move(prompt), size, 0, 0, {}});
}

void Scheduler::append(RequestId id, Token token, int accepted) {
  Sequence& sequence = *find(id);
  sequence.cached -= std::exchange(sequence.drafts, 0) - accepted;
  sequence.tokens.resize(sequence.cached);
  sequence.tokens.push_back(token);
}

int Scheduler::make_room_for_drafts(RequestId id, int wanted) {
  Sequence& sequence = *find(id);
  const auto room = [&] {
    return static_cast<int>(std::ssize(sequence.pages) * kPageTokens - std::ssize(sequence.tokens));
  };
  if (wanted > 0 && room() < wanted && !free_pages_.empty()) take_page(sequence);
  return std::clamp(room(), 0, wanted);
}

void Scheduler::add_drafts(RequestId id, std::span<const Token> drafts) {
  Sequence& sequence = *find(id);
  sequence.tokens.insert(sequence.tokens.end(), drafts.begin(), drafts.end());
  sequence.drafts = static_cast<int>(drafts.size());
}

void Scheduler::remove(RequestId id) {
  const auto sequence = find(id);
  release(*sequence);
  sequences_.erase(sequence);
}

std::list<Scheduler::Sequence>::iterator Scheduler::find(RequestId id) {
  return std::ranges::find(sequences_, id, &Sequence::id);
}

void Scheduler::take_page(Sequence& sequence) {
  sequence.pages.push_back(free_pages_.back());
  free_pages_.pop_back();
}

void Scheduler::release(Sequence& sequence) {
  free_pages_.insert(free_pages_.end(), sequence.pages.rbegin(), sequence.pages.rend());
  sequence.pages.clear();
  sequence.cached = 0;
  sequence.tokens.resize(sequence.tokens.size() - std::exchange(sequence.drafts, 0));
}

void Scheduler::preempt_all() {
  for (Sequence& sequence : sequences_) release(sequence);
}

// Takes pages for all the sequence's tokens. One that is already running may take them from a
// younger one; a new one waits.
bool Scheduler::claim_pages(Sequence& sequence) {
  const size_t needed = ceil_div(sequence.tokens.size(), kPageTokens);
  while (sequence.pages.size() + free_pages_.size() < needed) {
    if (sequence.pages.empty()) return false;
    const auto waiting =
        std::ranges::find_if(sequences_, [](const Sequence& s) { return s.pages.empty(); });
    Sequence& youngest = *std::prev(waiting);
    if (&youngest == &sequence) return false;
    release(youngest);
  }
  while (sequence.pages.size() < needed) take_page(sequence);
  return true;
}

Scheduler::Step Scheduler::schedule() {
  Step step;
  int prompt_budget = chunk_;
  for (int running = 0; Sequence & sequence : sequences_) {
    if (++running > max_sequences_ || !claim_pages(sequence)) break;
    const int pending = static_cast<int>(sequence.tokens.size()) - sequence.cached;
    const int outputs = 1 + sequence.drafts;
    const int rows = std::min(pending, std::max(chunk_, outputs));
    if (rows > outputs) {
      if (rows > prompt_budget) continue;
      prompt_budget -= rows;
    }
    for (const int end = sequence.cached + rows; sequence.cached < end;) {
      const int prompt_left = sequence.prompt_size - sequence.cached;
      const int count =
          std::min(end - sequence.cached, prompt_left > 0 ? prompt_left : kMaxDecodeRows);
      step.batch.append(std::span(sequence.tokens).subspan(sequence.cached, count), sequence.cached,
                        sequence.pages);
      step.requests.push_back(sequence.id);
      sequence.cached += count;
    }
    for (int i = outputs; i > 0 && rows == pending; --i)
      step.batch.output_rows.push_back(step.batch.rows() - i);
  }
  return step;
}

}  // namespace abyssal
