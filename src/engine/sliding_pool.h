#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <vector>

#include "backend/batch.h"

namespace abyssal {

// The pages of the caches that have a window. Each is attached to one lasting page, its owner, and
// covers the same tokens. They are large and few, so only some lasting pages have one, and a prefix
// can be reused only up to such a page.
//
// One that nobody holds stays with its owner until the pool has no blank page left. They then go by
// the GreedyDual rule: each is good for its worth, on a clock that evictions advance. So a long
// prompt doesn't flush the pages that are worth most, and none stays for ever.
class SlidingPool {
 public:
  SlidingPool(int pages, int owners);

  PageId page_of(PageId owner) const { return attached_[owner]; }
  bool has(PageId owner) const { return page_of(owner) != kNoPage; }

  // The owner's page. If it has none, one must be available, and its contents are undefined.
  PageId hold(PageId owner);
  // With a worth of 0, nobody can reuse it. If the worth `is_kept`, renew() leaves it.
  void release(PageId owner, int worth, bool is_kept = false);
  // If the owner has an idle page, replaces its worth and starts its time anew.
  void renew(PageId owner, int worth);
  // For when `from` turns out to hold the same tokens as `to`: the caller's hold passes to that.
  void hand_over(PageId from, PageId to);
  // Blanks the owner's page, if it has one. Nobody may hold it.
  void drop(PageId owner);

  std::function<void(PageId owner)> before_drop;  // May be empty.

 private:
  using Idle = std::multimap<int64_t, PageId>;  // By the time on the clock at which they expire.

  struct Page {
    PageId owner = kNoPage;
    int holders = 0;
    int worth = 0;  // The most that any holder has given.
    bool keeps_worth = false;
    std::optional<Idle::iterator> place = {};
  };

  std::vector<Page> pages_;
  std::vector<PageId> attached_;  // By owner.
  std::vector<PageId> blank_;     // A stack, so that pages already in memory are used again.
  Idle idle_;
  int64_t clock_ = 0;
};

}  // namespace abyssal
