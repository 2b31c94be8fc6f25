// Ascend's indexer operator, which includes the top-k.
#include <cmath>
#include <numeric>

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
std::vector<Extent> from_running_totals(const char* name, const std::optional<Array>& array,
                                        Axis batch, int tokens) {
  require(array.has_value(), name, " is needed with the layout TND");
  const Argument totals(name, *array, {kInt32}, {batch});
  std::vector<Extent> extents;
  for (int i = 0, first = 0; i < totals.size(0); first += extents[i++].count) {
    const int end = totals.bounded(first, tokens, "running totals, up to the tokens given", i);
    extents.push_back({first, end - first});
  }
  const int last = extents.empty() ? 0 : extents.back().first + extents.back().count;
  require(last == tokens, name, " must be running totals that end at the ", tokens,
          " tokens given, not at ", last);
  return extents;
}

// For sequences that each have a place of their own. Without lengths, they fill it.
std::vector<Extent> from_lengths(const char* name, const std::optional<Array>& array, int batch,
                                 int room) {
  std::vector<Extent> extents(batch, {0, room});
  if (!array) return extents;
  const Argument lengths(name, *array, {kInt32}, {batch});
  for (int i = 0; i < batch; ++i) extents[i].count = lengths.bounded(0, room, "its room", i);
  return extents;
}

struct SequenceKeys {
  std::span<const PageId> pages;
  int count;
};

// All three layouts are pages: of the cache's size, of a whole sequence, or of one token.
ForeignKeys read_keys(Operators::Impl& state, const Array& key, const Argument& queries,
                      const IndexerOptions& options, std::span<SequenceKeys> sequences) {
  const char* name = "actual_seq_lengths_key";
  const std::optional<Array>& lengths = options.actual_seq_lengths_key;
  const auto batch = static_cast<int>(sequences.size());
  const int width = queries.size(3);
  const DType dtype = queries.dtype();
  const bool paged = options.layout_key == "PA_BSND";
  require(paged || options.layout_key == options.layout_query,
          "layout_key must be PA_BSND or the same as layout_query, not ",
          quote(options.layout_key));
  require(paged == options.block_table.has_value(),
          "block_table goes with the layout_key PA_BSND, and only with that");

  if (options.layout_key == "TND") {
    const Argument keys = Argument("key", key, {dtype}, {"tokens", 1, width}).with_dense_rows();
    const auto pages = state.pages_in_order(checked_product("key", keys.size(0), 1));
    for (size_t i = 0;
         const Extent& extent : from_running_totals(name, lengths, batch, keys.size(0)))
      sequences[i++] = {pages.subspan(extent.first, extent.count), extent.count};
    return {dtype, width, 1, {keys.at(), keys.byte_stride(0)}};
  }
  const Argument keys = (paged ? Argument("key", key, {dtype}, {"pages", "page size", 1, width})
                               : Argument("key", key, {dtype}, {batch, "tokens", 1, width}))
                            .with_dense_rows();
  if (paged) {
    require(lengths.has_value(), name, " is needed with the layout PA_BSND");
    const PageTables tables(*options.block_table, batch, keys.size(0), keys.size(1));
    const auto room = static_cast<int>(std::min<int64_t>(tables.most_tokens(), kMaxKeys));
    const std::vector<Extent> extents = from_lengths(name, lengths, batch, room);
    for (int i = 0; i < batch; ++i)
      sequences[i] = {tables.of(i, extents[i].count), extents[i].count};
  } else {
    const auto pages = state.pages_in_order(batch);
    const auto extents =
        from_lengths(name, lengths, batch, checked_product("key", keys.size(1), 1));
    for (int i = 0; i < batch; ++i) sequences[i] = {pages.subspan(i, 1), extents[i].count};
  }
  return {dtype, width, keys.size(1), {keys.at(), keys.byte_stride(0), keys.byte_stride(1)}};
}

IndexerResult make_padded_result(const Array& query, const IndexerOptions& options) {
  std::vector<int64_t> shape(query.shape.begin(), query.shape.end() - 2);
  shape.insert(shape.end(), {1, options.sparse_count});
  IndexerResult result{
      make_result(kInt32, shape),
      make_result(query.dtype, options.return_value ? shape : std::vector<int64_t>{0})};
  const int64_t count = std::reduce(shape.begin(), shape.end(), int64_t{1}, std::multiplies());
  std::fill_n(static_cast<int32_t*>(result.indices.data), count, -1);
  std::fill_n(static_cast<uint16_t*>(result.values.data), options.return_value ? count : 0,
              query.dtype == kBFloat16 ? to_bf16(-INFINITY) : to_f16(-INFINITY));
  return result;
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
  const char* name = "actual_seq_lengths_query";
  const std::vector<Extent> extents =
      packed ? from_running_totals(name, options.actual_seq_lengths_query, "batch", tokens)
             : from_lengths(name, options.actual_seq_lengths_query, queries.size(0), tokens);
  std::vector<SequenceKeys> sequences(extents.size());
  const ForeignKeys keys = read_keys(*impl_, key, queries, options, sequences);

  std::vector<ScoredRow> rows;
  for (int64_t i = 0; i < std::ssize(extents); ++i) {
    const auto [first, count] = extents[i];
    const int64_t slab = packed ? 0 : i;
    for (int token = first; token < first + count; ++token) {
      const int later = options.sparse_mode == kCausal ? first + count - 1 - token : 0;
      rows.push_back({slab * tokens + token, queries.at(slab, token), head_weights.at(slab, token),
                      sequences[i].pages, 0, std::max(sequences[i].count - later, 0)});
    }
  }

  IndexerResult result = make_padded_result(query, options);
  score_rows(*impl_, keys, queries, head_weights, rows,
             [&](const ScoredRow& row, std::span<const float> scores) {
               const std::span chosen(static_cast<int32_t*>(result.indices.data) + row.row * wanted,
                                      std::min(wanted, row.keys()));
               cpu::top_k(scores, chosen);
               cpu::sort_best_first(scores, chosen);
               if (!options.return_value) return;
               std::byte* values =
                   static_cast<std::byte*>(result.values.data) + row.row * wanted * 2;
               for (size_t i = 0; i < chosen.size(); ++i)
                 narrow(scores.subspan(chosen[i], 1), 1, query.dtype, values + 2 * i);
             });
  return result;
}

}  // namespace abyssal::ops
