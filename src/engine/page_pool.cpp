#include "engine/page_pool.h"

#include <algorithm>
#include <numeric>

namespace abyssal {

PagePool::Key PagePool::key_of(std::span<const Token> tokens, std::span<const PageId> pages,
                               size_t index, std::string_view salt) const {
  Key key{index == 0 ? kNoPage : pages[index - 1]};
  if (index == 0) key.salt = salt;
  const std::span own =
      tokens.subspan(index * paging_.page_tokens, paging_.page_tokens + lookahead_);
  key.tokens.assign(own.begin(), own.end());
  return key;
}

PagePool::PagePool(int pages, bool has_draft_layer, const Paging& paging, int sliding_pages)
    : lookahead_(has_draft_layer ? 1 : 0),
      paging_(paging),
      sliding_(sliding_pages, pages),
      pages_(pages),
      blank_(pages) {
  std::iota(blank_.rbegin(), blank_.rend(), 0);
}

std::vector<PageId> PagePool::match(std::span<const Token> tokens, std::string_view salt) const {
  std::vector<PageId> found;
  while ((found.size() + 1) * paging_.page_tokens < tokens.size()) {
    const auto entry = index_.find(key_of(tokens, found, found.size(), salt));
    if (entry == index_.end()) break;
    found.push_back(entry->second);
  }
  return found;
}

size_t PagePool::resumable(std::span<const PageId> matched) const {
  const auto has_window = [&](size_t count) {
    const std::span window =
        matched.first(count).last(std::min<size_t>(count, paging_.window_pages));
    return std::ranges::all_of(window, [&](PageId page) { return sliding_.has(page); });
  };
  size_t count = matched.size();
  while (!has_window(count)) --count;
  return count;
}

void PagePool::hold(PageId published) {
  Page& page = pages_[published];
  if (page.holders++ == 0) idle_.erase(page.place);
}

PageId PagePool::take() {
  if (blank_.empty()) evict_oldest();
  const PageId page = blank_.back();
  blank_.pop_back();
  pages_[page].holders = 1;
  return page;
}

void PagePool::release(PageId page) {
  if (--pages_[page].holders > 0) return;
  if (pages_[page].entry) {
    pages_[page].place = idle_.insert(idle_.end(), page);
  } else {
    blank_.push_back(page);
  }
}

PageId PagePool::publish(PageId page, const Key& key) {
  const auto [entry, is_new] = index_.try_emplace(key, page);
  if (is_new) {
    pages_[page].entry = entry;
  } else {
    hold(entry->second);
    sliding_.hand_over(page, entry->second);
    release(page);
  }
  return entry->second;
}

void PagePool::forget() {
  while (!idle_.empty()) evict_oldest();
}

void PagePool::evict_oldest() {
  if (before_eviction) before_eviction(idle_.front());
  Page& page = pages_[idle_.front()];
  index_.erase(page.entry.value());
  page.entry.reset();
  sliding_.drop(idle_.front());
  blank_.push_back(idle_.front());
  idle_.pop_front();
}

}  // namespace abyssal
