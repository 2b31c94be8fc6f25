#pragma once

#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "abyssal/info.h"
#include "engine/disk/cache.h"
#include "engine/page_pool.h"

namespace abyssal {

// Decides what runs in each step and who holds which cache pages. It is integer bookkeeping alone.
//
// Sequences start in order of arrival. A step has every decode row, and a few chunks' worth of
// prompt rows. Chunks count from the end of the reused prefix, and are never cut to suit batch
// mates. When pages run out, the youngest sequence gives its own up and is recomputed later: its
// prompt in chunks, and what it had generated in segments short enough to count as decode steps.
//
// Sliding pages are claimed step by step, and there are always enough of them.
class Scheduler {
 public:
  struct Settings {
    int pages = 0;
    int chunk = 0;
    int max_sequences = 0;
    bool reuses_prefixes = false;
    bool has_draft_layer = true;
    Paging paging = {};
    int sliding_pages = 0;  // As many as sliding_pages_for() says, or one for every page.
    int chunks = 1;         // In a step.
  };

  struct Step {
    Batch batch;                      // Its spans last until the scheduler next changes.
    std::vector<RequestId> requests;  // Of each segment.
    bool only_decodes = true;
  };

  explicit Scheduler(const Settings& settings)
      : settings_(settings),
        pool_(settings.pages, settings.has_draft_layer, settings.paging, settings.sliding_pages) {}

  // Published pages then go there too, and a sequence that starts has no rows until it has those
  // that are there. The cache must outlive this.
  void use_disk(disk::Cache& cache);

  // Ids rise with arrival. A sequence must never outgrow the whole pool. One that `scores_prompt`
  // gets an output row for every token, once each. If prefixes are reused, any other gets one at
  // the end of each segment of its prompt, and must be removed before publish() if those logits
  // aren't finite.
  void add(RequestId id, std::vector<Token> prompt, bool scores_prompt = false,
           std::string salt = {});
  // Keeps the first `accepted` drafts, forgets the others, and adds `token`.
  void append(RequestId id, Token token, int accepted = 0);
  void remove(RequestId id);
  // A paused sequence has no rows. Unless it may `keep` them, it has no pages and no place either.
  // These three ignore an id that they don't know.
  void pause(RequestId id, bool keep = false);
  void resume(RequestId id);
  // Lower goes first, before age counts. It may preempt higher ones in order to start.
  void set_priority(RequestId id, int priority);
  // How many of the `wanted` have a place. Drafts preempt nobody.
  int make_room_for_drafts(RequestId id, int wanted);
  // The next step has an output row for each.
  void add_drafts(RequestId id, std::span<const Token> drafts);

  // With the drafts.
  std::span<const Token> tokens(RequestId id) { return sequences_.at(id).tokens; }
  std::span<const PageId> pages(RequestId id) { return sequences_.at(id).pages; }
  std::span<const PageId> sliding_pages(RequestId id) { return sequences_.at(id).sliding; }
  // The tokens of its prompt that it never had to compute.
  int reused(RequestId id) { return sequences_.at(id).reused; }

  bool empty() const;  // Of work for a step.
  Occupancy occupancy() const;

  // The step's tokens count as cached from here on.
  Step schedule();
  // Offers the full pages for reuse. The step must have filled all their caches, the draft layer's
  // too, and its tokens must have been appended.
  void publish();
  // Leaves every page blank.
  void preempt_all();

 private:
  using Rank = std::pair<int, RequestId>;

  struct Sequence {
    RequestId id;
    std::vector<Token> tokens;
    std::string salt;
    int prompt_size = 0;
    bool scores_prompt = false;
    bool is_paused = false;
    int priority = 0;
    int next_output = 0;  // The first position whose logits are still wanted.
    int reused = 0;
    int drafts = 0;  // At the end of the tokens.
    int cached = 0;
    size_t published = 0;  // Pages.
    std::vector<PageId> pages = {};
    // Its sliding pages, as far as its rows have come. It holds those from `slid` on.
    std::vector<PageId> sliding = {};
    size_t slid = 0;
    size_t parted = 0;  // How many pages it matched, if the last had lost its window.
    disk::Trail trail = {};
    bool is_restoring = false;

    Rank rank() const { return {priority, id}; }
    int pending() const { return static_cast<int>(tokens.size()) - cached; }
    bool decodes() const { return pending() == 1 + drafts; }
    // Only these may come from others' pages.
    std::span<const Token> reusable() const { return std::span(tokens).first(next_output + 1); }
  };

  using Queue = std::map<Rank, Sequence*>;

  int page_tokens() const { return settings_.paging.page_tokens; }
  Sequence* find(RequestId id);
  std::vector<Sequence*> claim_pages();
  bool gains_by_waiting(const Sequence& sequence) const;
  bool start(Sequence& sequence);
  bool displace_for(const Sequence& sequence);
  void grow(Sequence& sequence);
  void preempt(Sequence& sequence);
  void publish_pages(Sequence& sequence);
  void extend_window(Sequence& sequence, int tokens);
  void resume_window(Sequence& sequence);
  void slide_window(Sequence& sequence);
  void release_sliding(Sequence& sequence, size_t end, bool is_last);
  static void drop_drafts(Sequence& sequence);
  int tail_of(const Sequence& sequence) const;
  int next_chunk(const Sequence& sequence) const;
  void add_rows(Sequence& sequence, int rows, Step& step);

  // In scheduler_disk.cpp.
  void begin_restore(Sequence& sequence);
  bool poll_restore(Sequence& sequence);
  void adopt(Sequence& sequence, const disk::Restored& restored);
  void leave_disk(Sequence& sequence);
  void save_all(Sequence& sequence);
  void save(Sequence& sequence, size_t first, size_t resumed = 0);

  Settings settings_;
  PagePool pool_;
  disk::Cache* disk_ = nullptr;
  std::map<RequestId, Sequence> sequences_;
  Queue running_;  // Those that hold pages. A step's cost must not grow with the others.
  Queue waiting_;
  int64_t preemptions_ = 0;
  bool shortest_first_ = false;
  bool is_stuck_ = false;  // Behind paused sequences, until the caller changes something.
};

}  // namespace abyssal
