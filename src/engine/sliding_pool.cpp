#include "engine/sliding_pool.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/error.h"

namespace abyssal {

SlidingPool::SlidingPool(int pages, int owners)
    : pages_(pages), attached_(owners, kNoPage), blank_(pages) {
  std::iota(blank_.rbegin(), blank_.rend(), 0);
}

PageId SlidingPool::hold(PageId owner) {
  if (!has(owner)) {
    if (blank_.empty()) {
      require(!idle_.empty(), "internal error: there is no sliding page left");
      clock_ = idle_.begin()->first;
      drop(pages_[idle_.begin()->second].owner);
    }
    attached_[owner] = blank_.back();
    blank_.pop_back();
    pages_[attached_[owner]].owner = owner;
  }
  Page& page = pages_[attached_[owner]];
  if (page.place) idle_.erase(*page.place);
  page.place.reset();
  ++page.holders;
  return attached_[owner];
}

void SlidingPool::release(PageId owner, int worth, bool is_kept) {
  Page& page = pages_[attached_[owner]];
  page.worth = std::max(page.worth, worth);
  page.keeps_worth |= is_kept;
  if (--page.holders > 0) return;
  if (page.worth == 0) return drop(owner);
  page.place = idle_.emplace(clock_ + page.worth, attached_[owner]);
}

void SlidingPool::renew(PageId owner, int worth) {
  if (!has(owner)) return;
  Page& page = pages_[attached_[owner]];
  if (!page.place) return;
  idle_.erase(*page.place);
  if (!page.keeps_worth) page.worth = worth;
  page.place = idle_.emplace(clock_ + page.worth, attached_[owner]);
}

void SlidingPool::hand_over(PageId from, PageId to) {
  if (!has(from)) return;
  if (has(to)) {
    hold(to);
    release(from, 0);
  } else {
    attached_[to] = std::exchange(attached_[from], kNoPage);
    pages_[attached_[to]].owner = to;
  }
}

void SlidingPool::drop(PageId owner) {
  if (!has(owner)) return;
  if (before_drop) before_drop(owner);
  const PageId page = std::exchange(attached_[owner], kNoPage);
  if (const auto place = pages_[page].place) idle_.erase(*place);
  pages_[page] = {};
  blank_.push_back(page);
}

}  // namespace abyssal
