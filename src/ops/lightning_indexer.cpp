// Ascend's indexer operator, which includes the top-k.
#include <cmath>

#include "backend/cpu/top_k.h"
#include "ops/scoring.h"

namespace abyssal::ops {
namespace {

using enum DType;

constexpr int kMaxSparseCount = 8192;
constexpr int kUnmasked = 0;
constexpr int kCausal = 3;

// A sequence's rows within its tensor's token axis.
struct Extent {
  int first = 0;
  int count = 0;
};

// For sequences that lie end to end: entry i is where sequence i ends.
std::vector<Extent> from_running_totals(const Argument& totals, int tokens) {
  std::vector<Extent> extents;
  for (int i = 0, first = 0; i < totals.size(0); first += extents[i++].count) {
    const int end = totals.bounded(first, tokens, "running totals, up to the tokens given", i);
    extents.push_back({first, end - first});
  }
  const int last = extents.empty() ? 0 : extents.back().first + extents.back().count;
  require(last == tokens, totals.name(), " must be running totals that end at the ", tokens,
          " tokens given, not at ", last);
  return extents;
}

// Without totals, sequences each have a place of their own. Without lengths, they fill it.
std::vector<Extent> extents_of(const std::optional<Argument>& lengths, bool totals, int batch,
                               int room) {
  if (totals) return from_running_totals(lengths.value(), room);
  std::vector<Extent> extents(batch, {0, room});
  for (int i = 0; lengths && i < batch; ++i)
    extents[i].count = lengths->bounded(0, room, "its room", i);
  return extents;
}

std::optional<Argument> lengths_of(const char* name, const std::optional<Array>& array,
                                   const std::string& layout, Axis batch) {
  require(array || layout == "BSND", name, " is needed with the layout ", layout);
  if (!array) return {};
  return Argument(name, *array, {kInt32}, {batch});
}

int sequences_of(const IndexerCall& call) {
  return call.ranges.query_totals ? call.ranges.query_lengths.value().size(0)
                                  : call.queries.size(0);
}

// All three layouts are pages: of the cache's size, of a whole sequence, or of one token.
void describe_keys(const Array& key, const IndexerOptions& options, IndexerCall& call) {
  const int batch = sequences_of(call);
  const int width = call.queries.size(3);
  const DType dtype = call.queries.dtype();
  const bool paged = options.layout_key == "PA_BSND";
  require(paged || options.layout_key == options.layout_query,
          "layout_key must be PA_BSND or the same as layout_query, not ",
          quote(options.layout_key));
  require(paged == options.block_table.has_value(),
          "block_table goes with the layout_key PA_BSND, and only with that");

  KeyRanges& ranges = call.ranges;
  ranges.key_totals = options.layout_key == "TND";
  if (ranges.key_totals) {
    const Argument keys = Argument("key", key, {dtype}, {"tokens", 1, width}).with_dense_rows();
    ranges.most_keys = checked_product("key", keys.size(0), 1);
    call.keys = {dtype, keys.size(0), 1, {keys.at(), keys.byte_stride(0)}};
  } else {
    const Argument keys = (paged ? Argument("key", key, {dtype}, {"pages", "page size", 1, width})
                                 : Argument("key", key, {dtype}, {batch, "tokens", 1, width}))
                              .with_dense_rows();
    ranges.most_keys = checked_product("key", keys.size(1), 1);
    call.keys = {
        dtype, keys.size(0), keys.size(1), {keys.at(), keys.byte_stride(0), keys.byte_stride(1)}};
  }
  ranges.key_lengths = lengths_of("actual_seq_lengths_key", options.actual_seq_lengths_key,
                                  options.layout_key, batch);
  if (!options.block_table) return;
  const Argument table = block_table_of(*options.block_table, batch);
  ranges.block_table = table;
  ranges.most_keys = PageTables(table, call.keys.pages, call.keys.page_tokens).most_tokens();
}

std::vector<ScoredRow> list_rows(Operators::Impl& state, const IndexerCall& call) {
  const KeyRanges& ranges = call.ranges;
  const int batch = sequences_of(call);
  const int tokens = call.queries.size(1);
  const auto queries = extents_of(ranges.query_lengths, ranges.query_totals, batch, tokens);
  const auto keys = extents_of(ranges.key_lengths, ranges.key_totals, batch, ranges.most_keys);
  const auto in_order = state.pages_in_order(ranges.block_table ? 0 : call.keys.pages);
  std::vector<ScoredRow> rows;
  for (int i = 0; i < batch; ++i) {
    const std::span<const PageId> pages =
        ranges.block_table ? PageTables(*ranges.block_table, call.keys.pages, call.keys.page_tokens)
                                 .of(i, keys[i].count)
        : ranges.key_totals ? in_order.subspan(keys[i].first, keys[i].count)
                            : in_order.subspan(i, 1);
    const auto [first, count] = queries[i];
    const int64_t slab = ranges.query_totals ? 0 : i;
    for (int token = first; token < first + count; ++token) {
      const int later = ranges.causal ? first + count - 1 - token : 0;
      rows.push_back({slab * tokens + token, call.queries.at(slab, token),
                      call.weights.at(slab, token), pages, 0, std::max(keys[i].count - later, 0)});
    }
  }
  return rows;
}

void select_on_host(Operators::Impl& state, const IndexerCall& call, const IndexerResult& result) {
  const auto wanted = static_cast<int>(result.indices.shape.back());
  const int64_t count = int64_t{call.queries.size(0)} * call.queries.size(1) * wanted;
  const DType dtype = result.values.dtype;
  const bool with_values = result.values.shape.size() > 1;
  auto* indices = static_cast<int32_t*>(result.indices.data);
  std::fill_n(indices, count, -1);
  std::fill_n(static_cast<uint16_t*>(result.values.data), with_values ? count : 0,
              dtype == kBFloat16 ? to_bf16(-INFINITY) : to_f16(-INFINITY));
  const auto take = [&](const ScoredRow& row, std::span<const float> scores) {
    const std::span chosen(indices + row.row * wanted, std::min(wanted, row.keys()));
    cpu::top_k(scores, chosen);
    cpu::sort_best_first(scores, chosen);
    if (!with_values) return;
    std::byte* values = static_cast<std::byte*>(result.values.data) + row.row * wanted * 2;
    for (size_t i = 0; i < chosen.size(); ++i)
      narrow(scores.subspan(chosen[i], 1), 1, dtype, values + 2 * i);
  };
  score_rows(state, call, list_rows(state, call), take);
}

}  // namespace

IndexerResult Operators::lightning_indexer(const Array& query, const Array& key,
                                           const Array& weights, const IndexerOptions& options) {
  const bool packed = options.layout_query == "TND";
  require(packed || options.layout_query == "BSND", "layout_query must be BSND or TND, not ",
          quote(options.layout_query));
  const int wanted = options.sparse_count;
  require(wanted >= 1 && wanted <= kMaxSparseCount, "sparse_count must be from 1 to ",
          kMaxSparseCount, ", not ", wanted);
  require(options.sparse_mode == kCausal || options.sparse_mode == kUnmasked,
          "sparse_mode must be 3 (causal) or 0 (unmasked), not ", options.sparse_mode);
  const Argument queries =
      packed
          ? Argument("query", query, {kBFloat16, kFloat16}, {"tokens", "heads", "width"}).batched()
          : Argument("query", query, {kBFloat16, kFloat16}, {"batch", "tokens", "heads", "width"});
  check_index_queries(queries);
  const int tokens = queries.size(1);
  const int heads = queries.size(2);
  const Argument head_weights =
      packed
          ? Argument("weights", weights, {query.dtype, kFloat32}, {tokens, heads}).batched()
          : Argument("weights", weights, {query.dtype, kFloat32}, {queries.size(0), tokens, heads});
  const KeyRanges ranges{
      .query_lengths = lengths_of("actual_seq_lengths_query", options.actual_seq_lengths_query,
                                  options.layout_query, packed ? Axis("batch") : queries.size(0)),
      .query_totals = packed,
      .causal = options.sparse_mode == kCausal};
  IndexerCall call{queries, head_weights, {}, ranges};
  describe_keys(key, options, call);

  std::vector<int64_t> shape(query.shape.begin(), query.shape.end() - 2);
  shape.insert(shape.end(), {1, wanted});
  IndexerResult result{
      impl_->make_result(kInt32, shape),
      impl_->make_result(query.dtype, options.return_value ? shape : std::vector<int64_t>{0})};
  if (impl_->gpu) {
    impl_->gpu->select(call, result);
  } else {
    select_on_host(*impl_, call, result);
  }
  return result;
}

}  // namespace abyssal::ops
