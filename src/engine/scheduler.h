#pragma once

#include <list>
#include <span>
#include <vector>

#include "backend/batch.h"

namespace abyssal {

// Decides what runs in each step and who holds which cache pages. It is integer bookkeeping alone.
//
// Sequences are served in order of arrival. A prompt's chunks always end at multiples of the chunk
// size, so its rounding doesn't depend on its batch mates. When pages run out, the youngest
// sequence gives its own up and is recomputed later, to the same bits: its prompt in the same
// chunks, and what it had generated in segments short enough to count as decode steps.
class Scheduler {
 public:
  struct Step {
    Batch batch;                      // Its page tables last until the scheduler next changes.
    std::vector<RequestId> requests;  // Of each segment.
  };

  Scheduler(int pages, int chunk, int max_sequences);

  // A sequence must never outgrow the whole pool.
  void add(RequestId id, std::vector<Token> prompt);
  // Keeps the first `accepted` drafts, forgets the others and their cache entries, and adds
  // `token`.
  void append(RequestId id, Token token, int accepted = 0);
  void remove(RequestId id);
  // How many of the `wanted` have a place. Drafts take only free pages.
  int make_room_for_drafts(RequestId id, int wanted);
  // The next step has an output row for each.
  void add_drafts(RequestId id, std::span<const Token> drafts);

  std::span<const Token> tokens(RequestId id) { return find(id)->tokens; }  // With the drafts.
  std::span<const PageId> pages(RequestId id) { return find(id)->pages; }

  bool empty() const { return sequences_.empty(); }
  int free_pages() const { return static_cast<int>(free_pages_.size()); }

  // The step's tokens count as cached from here on.
  Step schedule();
  // Frees every page.
  void preempt_all();

 private:
  struct Sequence {
    RequestId id;
    std::vector<Token> tokens;
    int prompt_size = 0;
    int drafts = 0;  // At the end of the tokens.
    int cached = 0;
    std::vector<PageId> pages;
  };

  std::list<Sequence>::iterator find(RequestId id);
  bool claim_pages(Sequence& sequence);
  void take_page(Sequence& sequence);
  void release(Sequence& sequence);

  int chunk_;
  int max_sequences_;
  std::list<Sequence> sequences_;   // Oldest first. Those that hold pages come before the others.
  std::vector<PageId> free_pages_;  // A stack, so that pages already in memory are used again.
};

}  // namespace abyssal
