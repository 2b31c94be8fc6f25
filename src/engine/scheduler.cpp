#include "engine/scheduler.h"

#include <algorithm>
#include <utility>

#include "core/numbers.h"

namespace abyssal {

void Scheduler::add(RequestId id, std::vector<Token> prompt, bool scores_prompt) {
  const auto size = static_cast<int>(prompt.size());
  sequences_.push_back({.id = id,
                        .tokens = std::move(prompt),
                        .prompt_size = size,
                        .scores_prompt = scores_prompt,
                        .next_output = scores_prompt ? 0 : size - 1,
                        .reused = size});
}

void Scheduler::append(RequestId id, Token token, int accepted) {
  Sequence& sequence = *find(id);
  sequence.cached -= std::exchange(sequence.drafts, 0) - accepted;
  sequence.next_output = sequence.cached;
  sequence.tokens.resize(sequence.cached);
  sequence.tokens.push_back(token);
}

int Scheduler::make_room_for_drafts(RequestId id, int wanted) {
  Sequence& sequence = *find(id);
  const auto room = [&] {
    return static_cast<int>(std::ssize(sequence.pages) * kPageTokens - std::ssize(sequence.tokens));
  };
  if (wanted > 0 && room() < wanted && pool_.available() > 0)
    sequence.pages.push_back(pool_.take());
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

Occupancy Scheduler::occupancy() const {
  const auto running = static_cast<int>(std::ranges::count_if(sequences_, &Sequence::runs));
  return {.running = running,
          .waiting = static_cast<int>(sequences_.size()) - running,
          .pages = pool_.size(),
          .used_pages = pool_.size() - pool_.available(),
          .cached_pages = pool_.idle(),
          .preemptions = preemptions_};
}

Scheduler::Step Scheduler::schedule() {
  Step step;
  std::vector<Sequence*> prompts;
  for (Sequence* sequence : claim_pages()) {
    if (sequence->decodes()) {
      add_rows(*sequence, sequence->pending(), step);
    } else {
      prompts.push_back(sequence);
    }
  }
  step.only_decodes = prompts.empty();

  // The oldest prompt and the shortest take turns to go first, so that neither holds the other up.
  if (shortest_first_) std::ranges::stable_sort(prompts, {}, &Sequence::pending);
  shortest_first_ = !prompts.empty() && !shortest_first_;
  for (int budget = settings_.chunk; Sequence * sequence : prompts) {
    const int rows = next_chunk(*sequence);
    if (rows > budget) continue;
    budget -= rows;
    add_rows(*sequence, rows, step);
  }
  return step;
}

void Scheduler::publish() {
  if (!settings_.reuses_prefixes) return;
  for (Sequence& sequence : sequences_) {
    for (size_t& i = sequence.published; std::cmp_less(i, sequence.cached / kPageTokens); ++i) {
      sequence.pages[i] =
          pool_.publish(sequence.pages[i], pool_.key_of(sequence.tokens, sequence.pages, i));
    }
  }
}

void Scheduler::preempt_all() {
  for (Sequence& sequence : sequences_) release(sequence);
  pool_.forget();
}

std::list<Scheduler::Sequence>::iterator Scheduler::find(RequestId id) {
  return std::ranges::find(sequences_, id, &Sequence::id);
}

// The sequences that have pages for all their tokens.
std::vector<Scheduler::Sequence*> Scheduler::claim_pages() {
  std::vector<Sequence*> running;
  for (Sequence& sequence : sequences_) {
    if (!sequence.runs()) continue;
    if (!grow(sequence)) return running;
    running.push_back(&sequence);
  }
  auto places = settings_.max_sequences - std::ssize(running);
  for (Sequence& sequence : sequences_) {
    if (sequence.runs()) continue;
    if (places-- == 0) break;
    if (gains_by_waiting(sequence, running)) continue;  // Its place stays free.
    if (!start(sequence)) break;
    running.push_back(&sequence);
  }
  return running;
}

// Whether another sequence has yet to compute a page that this one could then reuse.
bool Scheduler::gains_by_waiting(const Sequence& sequence,
                                 std::span<Sequence* const> running) const {
  const std::span<const Token> own = sequence.reusable();
  return settings_.reuses_prefixes && std::ranges::any_of(running, [&](const Sequence* other) {
           if (other->decodes()) return false;
           const auto common = std::ranges::mismatch(own, other->tokens).in1 - own.begin();
           const auto pages =
               std::min<int64_t>(pool_.keyed_pages(common), (std::ssize(own) - 1) / kPageTokens);
           return other->cached < pages * kPageTokens;
         });
}

// Takes pages for all the sequence's tokens, unless that would preempt another.
bool Scheduler::start(Sequence& sequence) {
  std::vector<PageId> found = pool_.match(sequence.reusable());
  const auto shared = std::ranges::count_if(found, [&](PageId id) { return pool_.is_held(id); });
  if (ceil_div(std::ssize(sequence.tokens), kPageTokens) > shared + pool_.available()) return false;
  for (const PageId page : found) pool_.hold(page);
  sequence.published = found.size();
  sequence.cached = static_cast<int>(found.size()) * kPageTokens;
  sequence.reused = std::min(sequence.reused, sequence.cached);
  sequence.pages = std::move(found);
  return grow(sequence);
}

// Takes the pages that it lacks, from younger sequences if need be.
bool Scheduler::grow(Sequence& sequence) {
  while (sequence.pages.size() * kPageTokens < sequence.tokens.size()) {
    if (pool_.available() > 0) {
      sequence.pages.push_back(pool_.take());
      continue;
    }
    const auto youngest = std::find_if(sequences_.rbegin(), sequences_.rend(),
                                       [](const Sequence& other) { return other.runs(); });
    if (&*youngest == &sequence) return false;
    release(*youngest);
    ++preemptions_;
  }
  return true;
}

void Scheduler::release(Sequence& sequence) {
  for (; sequence.runs(); sequence.pages.pop_back()) pool_.release(sequence.pages.back());
  sequence.cached = 0;
  sequence.published = 0;
  sequence.tokens.resize(sequence.tokens.size() - std::exchange(sequence.drafts, 0));
}

// Where a repeat of the prompt would stop reusing and start to compute. The first run begins a
// segment there too, so that both give the same bits.
int Scheduler::tail_of(const Sequence& sequence) const {
  return settings_.reuses_prefixes ? (sequence.prompt_size - 1) / kPageTokens * kPageTokens : 0;
}

int Scheduler::next_chunk(const Sequence& sequence) const {
  const int rows = std::min(sequence.pending(), settings_.chunk);
  const int before_tail = tail_of(sequence) - sequence.cached;
  const bool ends_prompt = sequence.cached + rows >= sequence.prompt_size;
  return before_tail > 0 && !ends_prompt ? std::min(rows, before_tail) : rows;
}

void Scheduler::add_rows(Sequence& sequence, int rows, Step& step) const {
  for (const int end = sequence.cached + rows; sequence.cached < end;) {
    int stop = sequence.cached + kMaxDecodeRows;
    if (sequence.cached < sequence.prompt_size) stop = sequence.prompt_size;
    if (sequence.cached < tail_of(sequence)) stop = tail_of(sequence);
    const int count = std::min(stop, end) - sequence.cached;
    step.batch.append(std::span(sequence.tokens).subspan(sequence.cached, count), sequence.cached,
                      sequence.pages);
    step.requests.push_back(sequence.id);
    sequence.cached += count;

    std::vector<int32_t>& outputs = step.batch.output_rows;
    for (; sequence.next_output < sequence.cached; ++sequence.next_output)
      outputs.push_back(step.batch.rows() + sequence.next_output - sequence.cached);
    // A NaN spreads to earlier rows of its segment, and so to pages that sound prompts could match.
    if (settings_.reuses_prefixes && !sequence.scores_prompt &&
        sequence.cached < sequence.prompt_size) {
      outputs.push_back(step.batch.rows() - 1);
    }
  }
}

}  // namespace abyssal
