// DeepGEMM's indexer operators.
#include <cmath>

#include "ops/scoring.h"

namespace abyssal::ops {
namespace {

using enum DType;

constexpr int kRowAlignment = 256;
constexpr int kScheduleUnit = 256;  // Keys.
constexpr int kMaxProcessors = 1 << 16;

// Writes scores at their positions, or if `packed` from column 0.
Array write_logits(Operators::Impl& state, const IndexerCall& call,
                   const std::function<std::vector<ScoredRow>()>& list_rows, int columns,
                   bool clean, bool packed) {
  const int count = call.queries.size(0) * call.queries.size(1);
  Array logits = state.make_result(kFloat32, {count, columns}, kRowAlignment);
  if (state.gpu) {
    state.gpu->score(call, clean, packed, logits);
    return logits;
  }
  score_rows(state, call, list_rows(), [&](const ScoredRow& row, std::span<const float> scores) {
    float* out = static_cast<float*>(logits.data) + row.row * logits.strides[0];
    if (clean) std::fill_n(out, columns, -INFINITY);
    std::ranges::copy(scores, out + (packed ? 0 : row.begin));
  });
  return logits;
}

// Either [batch], counting the keys of each sequence's last query, or [batch, next_n].
Argument context_lens_of(const Array& lengths, Axis batch, Axis next_n) {
  return lengths.shape.size() == 1 ? Argument("context_lens", lengths, {kInt32}, {batch})
                                   : Argument("context_lens", lengths, {kInt32}, {batch, next_n});
}

}  // namespace

Array get_paged_mqa_logits_metadata(const Array& context_lens, int block_kv, int num_sms) {
  const Argument lengths = context_lens_of(context_lens, "batch", "next_n");
  require(block_kv >= 1, "block_kv must be at least 1, not ", block_kv);
  require(num_sms >= 1 && num_sms <= kMaxProcessors, "num_sms must be from 1 to ", kMaxProcessors,
          ", not ", num_sms);
  const int columns = context_lens.shape.size() == 1 ? 1 : lengths.size(1);
  std::vector<int64_t> units_before = {0};
  for (int i = 0; i < lengths.size(0); ++i) {
    int longest = 0;
    for (int j = 0; j < columns; ++j)
      longest = std::max(longest, lengths.bounded(0, kMaxKeys, "the most keys", i, j));
    units_before.push_back(units_before.back() + ceil_div(longest, kScheduleUnit));
  }

  // Row i is the sequence, and the unit within it, at which share i of the work starts.
  Array schedule = make_result(kInt32, {num_sms + 1, 2});
  auto* out = static_cast<int32_t*>(schedule.data);
  const int64_t total = units_before.back();
  for (int64_t share = 0; share <= num_sms; ++share) {
    const int64_t start = share * (total / num_sms) + std::min(share, total % num_sms);
    const auto sequence = std::prev(std::ranges::upper_bound(units_before, start));
    *out++ = static_cast<int32_t>(sequence - units_before.begin());
    *out++ = static_cast<int32_t>(start - *sequence);
  }
  return schedule;
}

Array Operators::fp8_mqa_logits(const Array& q, const std::pair<Array, Array>& kv,
                                const Array& weights, const Array& cu_seq_len_k_start,
                                const Array& cu_seq_len_k_end, bool clean_logits,
                                int max_seqlen_k) {
  const Argument queries = Argument("q", q, {kFloat8E4M3}, {"rows", "heads", "width"}).batched();
  check_index_queries(queries);
  const int count = queries.size(1);
  const Argument codes =
      Argument("kv[0]", kv.first, {kFloat8E4M3}, {"keys", queries.size(3)}).with_dense_rows();
  const int total = checked_product("kv[0]", codes.size(0), 1);
  const Argument scales("kv[1]", kv.second, {kFloat32}, {total});
  const Argument head_weights("weights", weights, {kFloat32}, {count, queries.size(2)});
  const Argument starts("cu_seq_len_k_start", cu_seq_len_k_start, {kInt32}, {count});
  const Argument ends("cu_seq_len_k_end", cu_seq_len_k_end, {kInt32}, {count});
  require(max_seqlen_k >= 0, "max_seqlen_k must not be negative");
  const bool packed = max_seqlen_k > 0;
  require(!packed || !clean_logits, "clean_logits must be false with max_seqlen_k");

  const auto list_rows = [&] {
    const std::span<const PageId> pages = impl_->pages_in_order(total);
    std::vector<ScoredRow> rows;
    for (int i = 0; i < count; ++i) {
      const int begin = starts.bounded(0, total, "the keys in kv", i);
      const int end = std::max(begin, ends.bounded(0, total, "the keys in kv", i));
      require(!packed || end - begin <= max_seqlen_k, "max_seqlen_k is ", max_seqlen_k,
              ", but row ", i, " has ", end - begin, " keys");
      rows.push_back({i, queries.at(0, i), head_weights.at(i), pages, begin, end});
    }
    return rows;
  };
  const KeyGrid keys{kFloat8E4M3,
                     total,
                     1,
                     {codes.at(), codes.byte_stride(0)},
                     {scales.at(), scales.byte_stride(0)}};
  const KeyRanges ranges{
      .starts = starts, .key_lengths = ends, .per_row = true, .most_keys = total};
  return write_logits(*impl_, {queries, head_weights, keys, ranges}, list_rows,
                      packed ? max_seqlen_k : total, clean_logits, packed);
}

Array Operators::fp8_paged_mqa_logits(const Array& q, const Array& kv_cache, const Array& weights,
                                      const Array& context_lens, const Array& block_table,
                                      const std::optional<Array>& schedule_meta,
                                      int max_context_len, bool clean_logits) {
  const Argument queries("q", q, {kFloat8E4M3}, {"batch", "next_n", "heads", "width"});
  check_index_queries(queries);
  const int batch = queries.size(0);
  const int next_n = queries.size(1);
  const int width = queries.size(3);
  const Argument cache =
      Argument("kv_cache", kv_cache, {kUInt8}, {"pages", "page size", 1, width + 4})
          .with_dense_rows();
  const int page_tokens = cache.size(1);
  require(page_tokens <= 1 || cache.byte_stride(1) == width + 4,
          "kv_cache must be contiguous within each page");
  const Argument head_weights("weights", weights, {kFloat32}, {batch * next_n, queries.size(2)});
  const Argument lengths = context_lens_of(context_lens, batch, next_n);
  const bool per_query = context_lens.shape.size() == 2;
  const PageTables tables(block_table_of(block_table, batch), cache.size(0), page_tokens);
  if (schedule_meta) Argument("schedule_meta", *schedule_meta, {kInt32}, {"num_sms + 1", 2}).at();
  require(max_context_len >= 0 && max_context_len <= kMaxKeys, "max_context_len must be from 0 to ",
          kMaxKeys, ", not ", max_context_len);
  require(!per_query || !clean_logits, "clean_logits must be false when context_lens has two axes");

  const auto length_at = [&](int sequence, int query) {
    lengths.bounded(0, max_context_len, "max_context_len", sequence, query);
    return lengths.bounded(0, tables.most_tokens(), "the room in block_table", sequence, query);
  };
  const auto list_rows = [&] {
    std::vector<ScoredRow> rows;
    for (int sequence = 0; sequence < batch; ++sequence) {
      int longest = 0;
      for (int i = 0; i < next_n; ++i) {
        const int64_t row = int64_t{sequence} * next_n + i;
        const int end = per_query ? length_at(sequence, i)
                                  : std::max(length_at(sequence, 0) - next_n + i + 1, 0);
        rows.push_back({row, queries.at(sequence, i), head_weights.at(row), {}, 0, end});
        longest = std::max(longest, end);
      }
      const std::span<const PageId> pages = tables.of(sequence, longest);
      for (ScoredRow& row : std::span(rows).last(next_n)) row.pages = pages;
    }
    return rows;
  };
  // Despite its declared shape, a page holds all its keys and then all their scales.
  const KeyGrid keys{kFloat8E4M3,
                     cache.size(0),
                     page_tokens,
                     {cache.at(), cache.byte_stride(0), width},
                     {cache.at() + int64_t{page_tokens} * width, cache.byte_stride(0), 4}};
  const KeyRanges ranges{.key_lengths = lengths,
                         .per_row = per_query,
                         .block_table = tables.table(),
                         .causal = !per_query,
                         .most_keys = std::min(max_context_len, tables.most_tokens())};
  return write_logits(*impl_, {queries, head_weights, keys, ranges}, list_rows, max_context_len,
                      clean_logits, false);
}

}  // namespace abyssal::ops
