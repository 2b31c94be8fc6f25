#include "engine/scheduler.h"

#include <algorithm>
#include <numeric>

#include "core/numbers.h"

namespace abyssal {

Scheduler::Scheduler(int pages, int chunk, int max_sequences)
    : chunk_(chunk), max_sequences_(max_sequences), free_pages_(pages) {
  std::iota(free_pages_.rbegin(), free_pages_.rend(), 0);
}

void Scheduler::add(RequestId id, std::vector<Token> prompt) {
  sequences_.push_back({id, std::move(prompt), 0, {}});
}

void Scheduler::append(RequestId id, Token token) { find(id)->tokens.push_back(token); }

void Scheduler::remove(RequestId id) {
  const auto sequence = find(id);
  release(*sequence);
  sequences_.erase(sequence);
}

std::list<Scheduler::Sequence>::iterator Scheduler::find(RequestId id) {
  return std::ranges::find(sequences_, id, &Sequence::id);
}

void Scheduler::release(Sequence& sequence) {
  free_pages_.insert(free_pages_.end(), sequence.pages.rbegin(), sequence.pages.rend());
  sequence.pages.clear();
  sequence.cached = 0;
}

void Scheduler::preempt_all() {
  for (Sequence& sequence : sequences_) release(sequence);
}

// Takes pages for all the sequence's tokens. One that is already running may take them from a
// younger one; a new one waits.
bool Scheduler::claim_pages(Sequence& sequence) {
  const size_t needed = ceil_div(sequence.tokens.size(), kPageTokens) - sequence.pages.size();
  while (free_pages_.size() < needed) {
    if (sequence.pages.empty()) return false;
    const auto waiting =
        std::ranges::find_if(sequences_, [](const Sequence& s) { return s.pages.empty(); });
    Sequence& youngest = *std::prev(waiting);
    if (&youngest == &sequence) return false;
    release(youngest);
  }
  for (size_t i = 0; i < needed; ++i) {
    sequence.pages.push_back(free_pages_.back());
    free_pages_.pop_back();
  }
  return true;
}

Scheduler::Step Scheduler::schedule() {
  Step step;
  int prompt_budget = chunk_;
  for (int running = 0; Sequence & sequence : sequences_) {
    if (++running > max_sequences_ || !claim_pages(sequence)) break;
    const int pending = static_cast<int>(sequence.tokens.size()) - sequence.cached;
    const int rows = std::min(pending, chunk_);
    if (rows > 1) {
      if (rows > prompt_budget) continue;
      prompt_budget -= rows;
    }
    step.batch.append(std::span(sequence.tokens).subspan(sequence.cached, rows), sequence.cached,
                      sequence.pages);
    sequence.cached += rows;
    if (rows == pending) {
      step.batch.output_rows.push_back(step.batch.rows() - 1);
      step.outputs.push_back(sequence.id);
    }
  }
  return step;
}

}  // namespace abyssal
