#pragma once

#include <functional>
#include <list>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/sliding_pool.h"
#include "model/paging.h"

namespace abyssal {

// Who holds each page of the KV cache, and which prefix a full page stands for. A page number
// covers every layer's records, the indexer's keys and the draft layer's entries alike.
//
// A page that nobody holds keeps its prefix until the pool has no blank page left, and then the one
// that was released longest ago goes first. Whoever holds a page holds those before it, and
// releases from the end, so a page never outlives its forerunner.
class PagePool {
 public:
  struct Key {
    PageId before = kNoPage;
    std::vector<Token> tokens = {};
    std::string salt = {};  // Only a first page has it, since the others lead back to one.

    bool operator<(const Key& other) const {
      if (before != other.before) return before < other.before;
      return salt != other.salt ? salt < other.salt : tokens < other.tokens;
    }
  };

  // A key holds its page's tokens. With a draft layer it also holds the next, which that layer's
  // last entry depends on.
  PagePool(int pages, bool has_draft_layer, const Paging& paging = {}, int sliding_pages = 0);
  PagePool(PagePool&&) = delete;

  // Of page `index` of a sequence whose earlier pages have all been published.
  Key key_of(std::span<const Token> tokens, std::span<const PageId> pages, size_t index,
             std::string_view salt = {}) const;
  // How many pages have a whole key in so many tokens.
  int keyed_pages(int64_t tokens) const {
    return static_cast<int>((tokens - lookahead_) / paging_.page_tokens);
  }

  int size() const { return static_cast<int>(pages_.size()); }
  int available() const { return static_cast<int>(blank_.size() + idle_.size()); }
  int idle() const { return static_cast<int>(idle_.size()); }  // Available, and with a prefix.
  bool is_held(PageId page) const { return pages_[page].holders > 0; }

  SlidingPool& sliding() { return sliding_; }

  // The longest run of published pages that `tokens` start with, short of the last token, whose
  // logits are wanted. It takes none of them.
  std::vector<PageId> match(std::span<const Token> tokens, std::string_view salt = {}) const;
  // How many of those can be reused: a sequence goes on only from a page whose window is there too.
  size_t resumable(std::span<const PageId> matched) const;
  void hold(PageId published);
  // A page to write to. One must be available.
  PageId take();
  void release(PageId page);
  // Offers a full page to others. Returns the page that the caller now holds, which is an earlier
  // one if that has the same key. So it is with the sliding page.
  PageId publish(PageId page, const Key& key);
  // Blanks every page that nobody holds.
  void forget();

  std::function<void(PageId)> before_eviction;  // May be empty.

 private:
  using Index = std::map<Key, PageId>;  // Whole keys and no hash, so two prefixes can't collide.

  struct Page {
    int holders = 0;
    std::optional<Index::iterator> entry;
    std::list<PageId>::iterator place;  // In `idle_`, while it has an entry and no holder.
  };

  void evict_oldest();

  int lookahead_;
  Paging paging_;
  SlidingPool sliding_;
  std::vector<Page> pages_;
  Index index_;
  std::vector<PageId> blank_;  // A stack, so that pages already in memory are used again.
  std::list<PageId> idle_;
};

}  // namespace abyssal
