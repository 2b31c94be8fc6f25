#include "engine/scheduler.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "core/numbers.h"

namespace abyssal {
namespace {

// An idle window is worth the pages that it would spare computing, times the odds of that. Most
// likely a later prompt goes on from the end of a prompt or a reply, or from where two have parted.
int likely_worth(size_t index) { return 16 * static_cast<int>(index + 1); }

// Any other is worth the largest power of two that divides its place. So those that survive are
// evenly spread, and no prefix is far from one.
int spread_worth(size_t index) { return 1 << std::countr_zero(index + 1); }

}  // namespace

void Scheduler::add(RequestId id, std::vector<Token> prompt, bool scores_prompt, std::string salt) {
  const auto size = static_cast<int>(prompt.size());
  sequences_[id] = {.id = id,
                    .tokens = std::move(prompt),
                    .salt = std::move(salt),
                    .prompt_size = size,
                    .scores_prompt = scores_prompt,
                    .next_output = scores_prompt ? 0 : size - 1,
                    .reused = size};
  resume(id);
}

void Scheduler::append(RequestId id, Token token, int accepted) {
  Sequence& sequence = sequences_.at(id);
  sequence.cached -= std::exchange(sequence.drafts, 0) - accepted;
  sequence.next_output = sequence.cached;
  sequence.tokens.resize(sequence.cached);
  sequence.tokens.push_back(token);
}

int Scheduler::make_room_for_drafts(RequestId id, int wanted) {
  Sequence& sequence = sequences_.at(id);
  const auto room = [&] {
    return static_cast<int>(std::ssize(sequence.pages) * page_tokens() -
                            std::ssize(sequence.tokens));
  };
  if (wanted > 0 && room() < wanted && pool_.available() > 0)
    sequence.pages.push_back(pool_.take());
  const int granted = std::clamp(room(), 0, wanted);
  if (granted > 0) extend_window(sequence, static_cast<int>(sequence.tokens.size()) + granted);
  return granted;
}

void Scheduler::add_drafts(RequestId id, std::span<const Token> drafts) {
  Sequence& sequence = sequences_.at(id);
  sequence.tokens.insert(sequence.tokens.end(), drafts.begin(), drafts.end());
  sequence.drafts = static_cast<int>(drafts.size());
}

void Scheduler::remove(RequestId id) {
  pause(id);
  sequences_.erase(id);
}

void Scheduler::pause(RequestId id, bool keep) {
  Sequence* sequence = find(id);
  if (sequence == nullptr) return;
  sequence->is_paused = true;
  waiting_.erase(sequence->rank());
  drop_drafts(*sequence);
  if (!keep && running_.contains(sequence->rank())) preempt(*sequence);
}

void Scheduler::resume(RequestId id) {
  Sequence* sequence = find(id);
  if (sequence == nullptr) return;
  sequence->is_paused = false;
  if (!running_.contains(sequence->rank())) waiting_[sequence->rank()] = sequence;
}

void Scheduler::set_priority(RequestId id, int priority) {
  Sequence* sequence = find(id);
  if (sequence == nullptr) return;
  for (Queue* queue : {&running_, &waiting_}) {
    if (queue->erase(sequence->rank()) > 0) queue->emplace(Rank(priority, id), sequence);
  }
  sequence->priority = priority;
}

// For a change, after which a step may have rows again.
Scheduler::Sequence* Scheduler::find(RequestId id) {
  is_stuck_ = false;
  const auto found = sequences_.find(id);
  return found == sequences_.end() ? nullptr : &found->second;
}

bool Scheduler::empty() const {
  const auto is_paused = [](const auto& entry) { return entry.second->is_paused; };
  return is_stuck_ || (waiting_.empty() && std::ranges::all_of(running_, is_paused));
}

Occupancy Scheduler::occupancy() const {
  const int units = page_tokens() / kPageTokens;
  return {.running = static_cast<int>(running_.size()),
          .waiting = static_cast<int>(waiting_.size()),
          .pages = pool_.size() * units,
          .used_pages = (pool_.size() - pool_.available()) * units,
          .cached_pages = pool_.idle() * units,
          .preemptions = preemptions_};
}

Scheduler::Step Scheduler::schedule() {
  for (const auto& [rank, sequence] : running_) {
    if (!poll_restore(*sequence)) slide_window(*sequence);
  }
  Step step;
  std::vector<Sequence*> prompts;
  bool awaits_disk = false;
  for (Sequence* sequence : claim_pages()) {
    awaits_disk |= sequence->is_restoring;
    if (sequence->is_paused || sequence->is_restoring) continue;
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
  for (int budget = settings_.chunk * settings_.chunks; Sequence * sequence : prompts) {
    for (int turn = 0; turn < settings_.chunks; ++turn) {
      const int rows = next_chunk(*sequence);
      if (rows == 0 || rows > budget) break;
      budget -= rows;
      add_rows(*sequence, rows, step);
    }
  }
  // A later chunk of a sequence may have moved the table that its earlier ones were given.
  for (size_t i = 0; i < step.requests.size(); ++i)
    step.batch.segments[i].sliding_pages = sequences_.at(step.requests[i]).sliding;
  is_stuck_ = step.requests.empty() && !awaits_disk;
  return step;
}

void Scheduler::publish() {
  if (!settings_.reuses_prefixes) return;
  for (const auto& [rank, sequence] : running_) {
    const size_t first = sequence->published;
    publish_pages(*sequence);
    save(*sequence, first);
  }
}

void Scheduler::publish_pages(Sequence& sequence) {
  std::vector<PageId>& pages = sequence.pages;
  for (size_t& i = sequence.published; std::cmp_less(i, sequence.cached / page_tokens()); ++i) {
    pages[i] = pool_.publish(pages[i], pool_.key_of(sequence.tokens, pages, i, sequence.salt));
    if (i < sequence.sliding.size()) sequence.sliding[i] = pool_.sliding().page_of(pages[i]);
  }
}

void Scheduler::preempt_all() {
  while (!running_.empty()) preempt(*running_.begin()->second);
  pool_.forget();
  is_stuck_ = false;
}

// The sequences that have pages for all their tokens.
std::vector<Scheduler::Sequence*> Scheduler::claim_pages() {
  for (const auto& [rank, sequence] : running_) grow(*sequence);  // That takes only later ones out.
  int kept_free = 0;
  const auto has_place = [&] { return std::ssize(running_) + kept_free < settings_.max_sequences; };
  for (auto next = waiting_.begin(); next != waiting_.end();) {
    Sequence& sequence = *next->second;
    if (has_place() && gains_by_waiting(sequence)) {
      ++kept_free;
    } else if (!has_place() || !start(sequence)) {
      if (displace_for(sequence)) continue;
      break;
    }
    next = waiting_.upper_bound(sequence.rank());
  }

  std::vector<Sequence*> ready;
  for (const auto& [rank, sequence] : running_) {
    if (sequence->pages.size() * page_tokens() >= sequence->tokens.size())
      ready.push_back(sequence);
  }
  return ready;
}

// Whether another sequence has yet to compute a page that this one could then reuse.
bool Scheduler::gains_by_waiting(const Sequence& sequence) const {
  const std::span<const Token> own = sequence.reusable();
  return settings_.reuses_prefixes && std::ranges::any_of(running_, [&](const auto& entry) {
           const Sequence* other = entry.second;
           if (other->decodes() || other->salt != sequence.salt) return false;
           const auto common = std::ranges::mismatch(own, other->tokens).in1 - own.begin();
           const auto pages =
               std::min<int64_t>(pool_.keyed_pages(common), (std::ssize(own) - 1) / page_tokens());
           return other->cached < pages * page_tokens();
         });
}

// Takes pages for all the sequence's tokens, unless that would preempt another.
bool Scheduler::start(Sequence& sequence) {
  std::vector<PageId> found = pool_.match(sequence.reusable(), sequence.salt);
  const size_t matched = found.size();
  found.resize(pool_.resumable(found));
  const auto shared = std::ranges::count_if(found, [&](PageId id) { return pool_.is_held(id); });
  if (ceil_div(std::ssize(sequence.tokens), page_tokens()) > shared + pool_.available())
    return false;
  for (const PageId page : found) pool_.hold(page);
  sequence.published = found.size();
  sequence.cached = static_cast<int>(found.size()) * page_tokens();
  sequence.parted = matched > found.size() ? matched : 0;
  sequence.pages = std::move(found);
  if (settings_.paging.window_pages > 0) resume_window(sequence);
  running_.insert(waiting_.extract(sequence.rank()));
  grow(sequence);
  begin_restore(sequence);
  if (!sequence.is_restoring) sequence.reused = std::min(sequence.reused, sequence.cached);
  return true;
}

bool Scheduler::displace_for(const Sequence& sequence) {
  if (running_.empty() || running_.rbegin()->second->priority <= sequence.priority) return false;
  preempt(*running_.rbegin()->second);
  ++preemptions_;
  return true;
}

// Takes the pages that it lacks, from later sequences if need be. The last may go without.
void Scheduler::grow(Sequence& sequence) {
  while (sequence.pages.size() * page_tokens() < sequence.tokens.size()) {
    if (pool_.available() > 0) {
      sequence.pages.push_back(pool_.take());
      continue;
    }
    Sequence& youngest = *running_.rbegin()->second;
    if (&youngest == &sequence) return;
    preempt(youngest);
    ++preemptions_;
  }
}

void Scheduler::preempt(Sequence& sequence) {
  leave_disk(sequence);
  running_.erase(sequence.rank());
  if (!sequence.is_paused) waiting_[sequence.rank()] = &sequence;
  release_sliding(sequence, sequence.sliding.size(), true);
  sequence.sliding.clear();
  for (; !sequence.pages.empty(); sequence.pages.pop_back()) pool_.release(sequence.pages.back());
  sequence.cached = 0;
  sequence.published = 0;
  drop_drafts(sequence);
}

// Holds the sliding pages of its first so many tokens, from where it has come.
void Scheduler::extend_window(Sequence& sequence, int tokens) {
  std::vector<PageId>& sliding = sequence.sliding;
  while (settings_.paging.window_pages > 0 && std::ssize(sliding) * page_tokens() < tokens)
    sliding.push_back(pool_.sliding().hold(sequence.pages[sliding.size()]));
}

// The conversation has gone past its earlier ends, which are now no better than other pages. But
// all its windows are still in use, and so start their time anew.
void Scheduler::resume_window(Sequence& sequence) {
  const size_t window = settings_.paging.window_pages;
  SlidingPool& sliding = pool_.sliding();
  sequence.slid = sequence.published - std::min(sequence.published, window);
  for (size_t i = 0; i < sequence.slid; ++i) {
    sliding.renew(sequence.pages[i], spread_worth(i / window));
  }
  sequence.sliding.assign(sequence.slid, kNoPage);
  extend_window(sequence, sequence.cached);
}

// It keeps the window of its last page boundary, from which its next turn would go on.
void Scheduler::slide_window(Sequence& sequence) {
  const int first = sequence.cached / page_tokens() - settings_.paging.window_pages;
  release_sliding(sequence, std::clamp<int64_t>(first, 0, std::ssize(sequence.sliding)), false);
}

void Scheduler::release_sliding(Sequence& sequence, size_t end, bool is_last) {
  const size_t window = settings_.paging.window_pages;
  for (size_t& i = sequence.slid; i < end; ++i) {
    const auto serves = [&](size_t pages) { return i < pages && pages <= i + window; };
    const bool parts = serves(sequence.parted);
    const bool likely = parts || is_last || serves(tail_of(sequence) / page_tokens());
    const int worth = likely ? likely_worth(i) : spread_worth(i / window);
    pool_.sliding().release(sequence.pages[i], i < sequence.published ? worth : 0, parts);
    sequence.sliding[i] = kNoPage;
  }
}

void Scheduler::drop_drafts(Sequence& sequence) {
  sequence.tokens.resize(sequence.tokens.size() - std::exchange(sequence.drafts, 0));
}

// Where a repeat of the prompt would stop reusing and start to compute. The first run begins a
// segment there too, so that both give the same bits.
int Scheduler::tail_of(const Sequence& sequence) const {
  return settings_.reuses_prefixes ? (sequence.prompt_size - 1) / page_tokens() * page_tokens() : 0;
}

int Scheduler::next_chunk(const Sequence& sequence) const {
  const int rows = std::min(sequence.pending(), settings_.chunk);
  const int before_tail = tail_of(sequence) - sequence.cached;
  const bool ends_prompt = sequence.cached + rows >= sequence.prompt_size;
  return before_tail > 0 && !ends_prompt ? std::min(rows, before_tail) : rows;
}

void Scheduler::add_rows(Sequence& sequence, int rows, Step& step) {
  extend_window(sequence, sequence.cached + rows);
  for (const int end = sequence.cached + rows; sequence.cached < end;) {
    int stop = sequence.cached + kMaxDecodeRows;
    if (sequence.cached < sequence.prompt_size) stop = sequence.prompt_size;
    if (sequence.cached < tail_of(sequence)) stop = tail_of(sequence);
    const int count = std::min(stop, end) - sequence.cached;
    step.batch.append(std::span(sequence.tokens).subspan(sequence.cached, count), sequence.cached,
                      sequence.pages, sequence.sliding,
                      std::span(sequence.tokens).first(sequence.cached));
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
