#pragma once

#include <numeric>
#include <vector>

#include "backend/batch.h"
#include "model/paging.h"

namespace abyssal {

// The page tables of a sequence that runs without a scheduler. It is number `index` of `count`,
// which each have `pages` pages, and go round an equal share of the sliding ones.
class FixedPages {
 public:
  FixedPages(const Capacity& capacity, int pages, int index = 0, int count = 1) : pages_(pages) {
    std::iota(pages_.begin(), pages_.end(), index * pages);
    const int share = capacity.sliding_pages / count;
    for (int i = 0; share > 0 && i < pages; ++i) sliding_.push_back(index * share + i % share);
  }

  // The sequence's tokens from `cached` on. They must outlive the batch.
  void append_to(Batch& batch, std::span<const Token> tokens, size_t cached) const {
    batch.append(tokens.subspan(cached), static_cast<int>(cached), pages_, sliding_,
                 tokens.first(cached));
  }

  // The same, in segments of at most `chunk`.
  Batch batch_of(std::span<const Token> tokens, size_t cached, size_t chunk) const {
    Batch batch;
    for (; cached < tokens.size(); cached += chunk)
      append_to(batch, tokens.first(std::min(cached + chunk, tokens.size())), cached);
    return batch;
  }

 private:
  std::vector<PageId> pages_;
  std::vector<PageId> sliding_;
};

}  // namespace abyssal
