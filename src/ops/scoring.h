// What the indexer's operators share.
#pragma once

#include <functional>

#include "ops/foreign_keys.h"
#include "ops/operators.h"

namespace abyssal::ops {

// One query and the positions that it scores. `begin` is 0 unless each page is one token.
struct ScoredRow {
  int64_t row;  // Of the result.
  const std::byte* query;
  const std::byte* weights;
  std::span<const PageId> pages;
  int begin;
  int end;

  int keys() const { return end - begin; }
};

// `queries` is [batch, rows, heads, width].
void check_index_queries(const Argument& queries);

// Calls `take` for every row, from any thread, with the scores of its positions. Neighbours that
// read much the same keys share one pass over them.
void score_rows(Operators::Impl& state, const IndexerCall& call, std::span<const ScoredRow> rows,
                const std::function<void(const ScoredRow&, std::span<const float>)>& take);

}  // namespace abyssal::ops
