#pragma once

#include <algorithm>
#include <deque>

#include "backend/backend.h"

namespace abyssal::check {

struct Sequence {
  int cached;
  int rows;
};

// A cache in which each sequence's tokens are random, its pages are out of order, and every other
// slot is NaN. The back end is left prepared for the sequences' last rows.
class Scene {
 public:
  // write(cache, rows, poison) stores that many new records for the prepared batch.
  template <typename Write>
  Scene(Backend& backend, const RecordSpec& spec, const std::vector<Sequence>& sequences,
        const Write& write) {
    const int page_tokens = spec.page_tokens;
    int pages = 0;
    for (const auto [cached, rows] : sequences) pages += ceil_div(cached + rows, page_tokens);
    cache_ = backend.make_cache(spec, pages);
    for (int taken = 0; const auto [cached, rows] : sequences) {
      std::vector<PageId>& table = tables_.emplace_back(ceil_div(cached + rows, page_tokens));
      std::vector<PageId>& sliding = tables_.emplace_back(table.size());
      for (size_t i = 0; i < table.size(); ++i, ++taken) {
        table[i] = pages - 1 - taken;
        sliding[i] = (taken + 1) % pages;
      }
      for (int first = 0; first < cached + rows; first += page_tokens) {
        for (const bool poison : {true, false}) {
          Batch page;
          page.append(std::vector<Token>(poison ? page_tokens
                                                : std::min(page_tokens, cached + rows - first)),
                      first, table, sliding);
          backend.prepare(page);
          write(*cache_, page.rows(), poison);
        }
      }
      batch_.append(std::vector<Token>(rows), cached, table, sliding);
    }
    backend.prepare(batch_);
  }

  KvCache& cache() const { return *cache_; }
  const Batch& batch() const { return batch_; }
  int rows() const { return batch_.rows(); }
  // All but the first, whose rows must stay untouched.
  SegmentRange segments() const { return {1, static_cast<int>(batch_.segments.size()) - 1}; }

 private:
  std::unique_ptr<KvCache> cache_;
  std::deque<std::vector<PageId>> tables_;
  Batch batch_;
};

}  // namespace abyssal::check
