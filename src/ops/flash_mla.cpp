// FlashMLA's operators, as calls of Backend::attend on a view of the caller's cache.
#include <cmath>

#include "backend/host/host_cache.h"
#include "ops/argument.h"
#include "ops/operators.h"

namespace abyssal::ops {
namespace {

using enum DType;

constexpr int kValueWidth = 512;
constexpr int kKeyWidth = 576;
constexpr int kFp8RowBytes = 656;
constexpr int kQueriesAtOnce = 4096;  // Bounds the scratch for their float32 form.

// What one row of queries attends to: the first `count` positions in the pages, or of its
// selection.
struct Keys {
  std::span<const PageId> pages;
  int count = 0;
};

struct Problem {
  Argument q;  // [batch, rows, heads, width]
  const HostCache& cache;
  float scale;
  std::optional<Argument> sink;
  int selection_width;  // 0: dense.
  std::function<Keys(int sequence, int index, int32_t* selection)> keys_of;
  // Takes a query's largest score and its log-sum-exp.
  std::function<void(int64_t row, int head, float largest, float log_sum)> report;
};

void check_queries(const Argument& q, const char* value_name, int value_width) {
  require(q.size(2) >= 1 && q.size(2) <= kMaxHeads, "q must have 1 to ", kMaxHeads, " heads, not ",
          q.size(2));
  require(q.size(3) == kKeyWidth || q.size(3) == kValueWidth, "q must be ", kKeyWidth, " or ",
          kValueWidth, " wide, not ", q.size(3));
  require(value_width == kValueWidth, value_name, " must be ", kValueWidth, ", not ", value_width);
  checked_product("q", q.size(0), q.size(1));
}

// `records` is [pages, page size, groups, width].
HostCache view_cache(const Argument& records, int width) {
  const CacheFormat format = records.dtype() == kBFloat16  ? CacheFormat::kBf16
                             : records.dtype() == kFloat16 ? CacheFormat::kF16
                                                           : CacheFormat::kFp8;
  return {{CacheSpec::Record::kLatent, format, records.size(2), kValueWidth, width - kValueWidth},
          {records.with_dense_rows().at(), records.size(1), records.byte_stride(0),
           records.byte_stride(2), records.byte_stride(1)}};
}

std::optional<Argument> sink_of(const std::optional<Array>& sink, int heads) {
  if (!sink) return std::nullopt;
  return Argument("attn_sink", *sink, {kFloat32}, {heads});
}

std::optional<Argument> topk_length_of(const std::optional<Array>& lengths, int count) {
  if (!lengths) return std::nullopt;
  return Argument("topk_length", *lengths, {kInt32}, {count});
}

// Rows that see one key more than the row before join its segment. Rows that see none are in none.
void add_row(Batch& batch, int row, const Keys& keys, bool may_join) {
  if (keys.count == 0) return;
  if (may_join && !batch.segments.empty()) {
    Segment& last = batch.segments.back();
    if (last.pages.data() == keys.pages.data() && last.first_row + last.rows == row &&
        last.length() + 1 == keys.count) {
      last.rows += 1;
      last.pages = keys.pages;
      return;
    }
  }
  batch.segments.push_back({row, 1, keys.count - 1, keys.pages});
}

void attend_rows(Operators::Impl& state, const Problem& problem, int first, int rows,
                 std::byte* out) {
  const Argument& q = problem.q;
  const int heads = q.size(2);
  const Tensor queries = state.queries.view<float>(rows, heads * q.size(3)).split_heads(heads);
  const Tensor statistics = state.per_head.view<float>(rows, heads * 2).split_heads(heads);
  const IndexTensor selection = state.per_key.view<int32_t>(rows, problem.selection_width);
  ThreadPool& pool = state.backend->pool();

  Batch batch;
  std::vector<bool> empty(rows);
  for (int i = 0; i < rows; ++i) {
    const Keys keys =
        problem.keys_of((first + i) / q.size(1), (first + i) % q.size(1), selection.at(i));
    state.reserve(keys.count);
    add_row(batch, i, keys, problem.selection_width == 0);
    empty[i] = keys.count == 0;
  }
  pool.run_rows(rows * heads, q.size(3), [&](int i) {
    const int row = first + i / heads;
    q.widen(q.at(row / q.size(1), row % q.size(1), i % heads), queries.at(i / heads, i % heads));
  });

  const Tensor values = queries.columns(0, kValueWidth);
  const Tensor rotary = queries.columns(kValueWidth, q.size(3) - kValueWidth);
  state.backend->prepare(batch);
  state.backend->attend(problem.cache, {0, static_cast<int>(batch.segments.size())},
                        {values, rotary, problem.scale, selection, statistics}, values);

  pool.run_rows(rows * heads, kValueWidth, [&](int i) {
    const int row = i / heads;
    const int head = i % heads;
    if (empty[row]) return problem.report(first + row, head, -INFINITY, INFINITY);
    const float log_sum = statistics.at(row, head)[1];
    problem.report(first + row, head, statistics.at(row, head)[0], log_sum);
    const float sink = problem.sink ? load<float>(problem.sink->at(head)) : -INFINITY;
    narrow({values.at(row, head), kValueWidth}, 1 / (1 + std::exp(sink - log_sum)), q.dtype(),
           out + (int64_t{first} * heads + i) * kValueWidth * 2);
  });
}

void attend(Operators::Impl& state, const Problem& problem, const Array& out) {
  const int rows = problem.q.size(0) * problem.q.size(1);
  const int step = std::clamp(kQueriesAtOnce / problem.q.size(2), 1, 64);
  for (int first = 0; first < rows; first += step) {
    attend_rows(state, problem, first, std::min(step, rows - first),
                static_cast<std::byte*>(out.data));
  }
}

void read_pages(Problem& problem, const Argument& records, const std::optional<Array>& block_table,
                const std::optional<Array>& cache_seqlens, const DecodeOptions& options) {
  require(!options.attn_sink, "attn_sink goes only with indices");
  require(!options.topk_length, "topk_length goes only with indices");
  require(block_table.has_value(), "block_table is needed without indices");
  require(cache_seqlens.has_value(), "cache_seqlens is needed without indices");
  const int batch = problem.q.size(0);
  const Argument lengths("cache_seqlens", *cache_seqlens, {kInt32}, {batch});
  const PageTables tables(*block_table, batch, records.size(0), records.size(1));
  std::vector<Keys> sequences(batch);
  for (int i = 0; i < batch; ++i) {
    const int length = lengths.bounded(0, std::min<int64_t>(tables.most_tokens(), kMaxKeys),
                                       "the room in block_table", i);
    sequences[i] = {tables.of(i, length), length};
  }
  const int last = options.causal ? problem.q.size(1) - 1 : 0;
  problem.keys_of = [sequences = std::move(sequences), last](int sequence, int index, int32_t*) {
    const Keys& all = sequences[sequence];
    return Keys{all.pages, std::max(all.count - std::max(last - index, 0), 0)};
  };
}

void read_slots(Problem& problem, const Argument& records, std::span<const PageId> pages,
                const Array& indices_array, const DecodeOptions& options) {
  require(options.is_fp8_kvcache, "indices needs is_fp8_kvcache to be true");
  require(!options.causal, "causal must be false with indices");
  const Argument& q = problem.q;
  const Argument indices("indices", indices_array, {kInt32}, {q.size(0), q.size(1), "topk"});
  const std::optional<Argument> lengths = topk_length_of(options.topk_length, q.size(0));
  const int slots = checked_product("k_cache", records.size(0), records.size(1));
  problem.sink = sink_of(options.attn_sink, q.size(2));
  problem.selection_width = checked_product("indices", indices.size(2), 1);
  problem.keys_of = [=](int sequence, int index, int32_t* selection) {
    const int topk = indices.size(2);
    const int used = lengths ? lengths->bounded(0, topk, "the width of indices", sequence) : topk;
    Keys keys{pages};
    for (int i = 0; i < used; ++i) {
      const int32_t slot = indices.integer(sequence, index, i);
      require(slot >= -1 && slot < slots, "indices[", sequence, ", ", index, ", ", i, "] is ", slot,
              ", but must be -1 or one of k_cache's ", slots, " slots");
      if (slot >= 0) selection[keys.count++] = slot;
    }
    return keys;
  };
}

}  // namespace

DecodeResult Operators::flash_mla_with_kvcache(const Array& q, const Array& k_cache,
                                               const std::optional<Array>& block_table,
                                               const std::optional<Array>& cache_seqlens,
                                               int head_dim_v, FlashMLASchedMeta /*metadata*/,
                                               const DecodeOptions& options) {
  const Argument queries("q", q, {kBFloat16, kFloat16}, {"batch", "s_q", "h_q", "width"});
  check_queries(queries, "head_dim_v", head_dim_v);
  const int rows = queries.size(1);
  const int heads = queries.size(2);
  const int width = queries.size(3);
  const bool fp8 = options.is_fp8_kvcache;
  require(!fp8 || width == kKeyWidth, "q must be ", kKeyWidth, " wide with is_fp8_kvcache");
  require(fp8 || element_bytes(k_cache.dtype) > 1, "an 8-bit k_cache needs is_fp8_kvcache");
  const Argument records =
      fp8 ? Argument("k_cache", k_cache, {kUInt8, kInt8, kFloat8E4M3},
                     {"pages", "page size", 1, kFp8RowBytes})
          : Argument("k_cache", k_cache, {q.dtype}, {"pages", "page size", "h_kv", width});
  require(records.size(2) > 0 && heads % records.size(2) == 0, "k_cache has ", records.size(2),
          " heads, which doesn't divide the ", heads, " of q");

  const HostCache cache = view_cache(records, width);
  const float scale = options.softmax_scale.value_or(1 / std::sqrt(static_cast<float>(width)));
  Problem problem{queries, cache, scale, {}, 0, {}, {}};
  if (options.indices) {
    read_slots(problem, records, impl_->pages_in_order(records.size(0)), *options.indices, options);
  } else {
    read_pages(problem, records, block_table, cache_seqlens, options);
  }
  DecodeResult result{make_result(q.dtype, {queries.size(0), rows, heads, kValueWidth}),
                      make_result(kFloat32, {queries.size(0), heads, rows})};
  problem.report = [&](int64_t row, int head, float, float log_sum) {
    static_cast<float*>(result.lse.data)[(row / rows * heads + head) * rows + row % rows] = log_sum;
  };
  attend(*impl_, problem, result.out);
  return result;
}

SparseResult Operators::flash_mla_sparse_fwd(const Array& q, const Array& kv, const Array& indices,
                                             float sm_scale, int d_v,
                                             const std::optional<Array>& attn_sink,
                                             const std::optional<Array>& topk_length) {
  const Argument queries =
      Argument("q", q, {kBFloat16, kFloat16}, {"s_q", "h_q", "width"}).batched();
  check_queries(queries, "d_v", d_v);
  const int rows = queries.size(1);
  const int heads = queries.size(2);
  const Argument records = Argument("kv", kv, {q.dtype}, {"s_kv", 1, queries.size(3)}).batched();
  const Argument listed("indices", indices, {kInt32}, {rows, 1, "topk"});
  const std::optional<Argument> lengths = topk_length_of(topk_length, rows);
  const int topk = checked_product("indices", listed.size(2), 1);

  const std::span<const PageId> pages = impl_->pages_in_order(1);
  const auto keys_of = [&](int, int row, int32_t* selection) {
    const int used = lengths ? lengths->bounded(0, topk, "the width of indices", row) : topk;
    Keys keys{pages};
    for (int i = 0; i < used; ++i) {
      const int32_t position = listed.integer(row, 0, i);
      if (position >= 0 && position < records.size(1)) selection[keys.count++] = position;
    }
    return keys;
  };
  SparseResult result{make_result(q.dtype, {rows, heads, kValueWidth}),
                      make_result(kFloat32, {rows, heads}), make_result(kFloat32, {rows, heads})};
  const auto report = [&](int64_t row, int head, float largest, float log_sum) {
    static_cast<float*>(result.max_logits.data)[row * heads + head] = largest;
    static_cast<float*>(result.lse.data)[row * heads + head] = log_sum;
  };
  const HostCache cache = view_cache(records, queries.size(3));
  attend(*impl_, {queries, cache, sm_scale, sink_of(attn_sink, heads), topk, keys_of, report},
         result.out);
  return result;
}

}  // namespace abyssal::ops
