#include "ops/scoring.h"

namespace abyssal::ops {
namespace {

constexpr size_t kRowsAtOnce = 32;

struct Group {
  std::span<const ScoredRow> rows;
  int begin;
  int end;
};

// The first rows, for as long as none of them would score many keys in vain.
Group next_group(std::span<const ScoredRow> rows) {
  Group group{rows.first(1), rows[0].begin, rows[0].end};
  int fewest = rows[0].keys();
  for (const ScoredRow& row : rows.subspan(1, std::min(kRowsAtOnce, rows.size()) - 1)) {
    const int begin = std::min(group.begin, row.begin);
    const int end = std::max(group.end, row.end);
    fewest = std::min(fewest, row.keys());
    if (row.pages.data() != rows[0].pages.data() || row.pages.size() != rows[0].pages.size() ||
        end - begin > fewest + fewest / 8 + kPageTokens) {
      break;
    }
    group = {rows.first(group.rows.size() + 1), begin, end};
  }
  return group;
}

}  // namespace

void check_index_queries(const Argument& queries) {
  require(queries.size(2) >= 1 && queries.size(2) <= kMaxHeads, queries.name(), " must have 1 to ",
          kMaxHeads, " heads, not ", queries.size(2));
  const int width = queries.size(3);
  require(width >= kBlockColumns && width <= kMaxScaleGroup && width % kBlockColumns == 0,
          queries.name(), " must be 32, 64, 96 or 128 wide, not ", width);
  checked_product(queries.name(), queries.size(0), queries.size(1));
}

void score_rows(Operators::Impl& state, const IndexerCall& call, std::span<const ScoredRow> rows,
                const std::function<void(const ScoredRow&, std::span<const float>)>& take) {
  const Argument& queries = call.queries;
  const ForeignKeys keys(call.keys, queries.size(3));
  state.reserve(1);
  ThreadPool& pool = state.backend->pool();
  const int heads = queries.size(2);
  while (!rows.empty()) {
    const Group group = next_group(rows);
    rows = rows.subspan(group.rows.size());
    const auto count = static_cast<int>(group.rows.size());
    const int span = group.end - group.begin;
    const Tensor wide =
        state.queries.view<float>(count, heads * queries.size(3)).split_heads(heads);
    const Tensor head_weights = state.per_head.view<float>(count, heads);
    const Tensor scores = state.per_key.view<float>(count, round_up(span, kPageTokens));

    pool.run_rows(count, heads * wide.width, [&](int i) {
      call.weights.widen(group.rows[i].weights, head_weights.at(i));
      for (int head = 0; head < heads; ++head)
        queries.widen(group.rows[i].query + head * queries.byte_stride(2), wide.at(i, head));
    });
    state.backend->score_keys({keys, group.rows[0].pages.subspan(group.begin), span}, wide,
                              head_weights, scores);
    pool.run(count, [&](int i, int) {
      const ScoredRow& row = group.rows[i];
      take(row, {scores.at(i) + (row.begin - group.begin), static_cast<size_t>(row.keys())});
    });
  }
}

}  // namespace abyssal::ops
