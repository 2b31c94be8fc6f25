// FlashMLA's operators, which on a CPU call Operations::attend on a view of the caller's cache.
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

using KeysOf = std::function<Keys(int sequence, int index, int32_t* selection)>;

struct Problem {
  const MlaCall& call;
  KeysOf keys_of;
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

RecordSpec spec_of(const Argument& records, int width) {
  const CacheFormat format = records.dtype() == kBFloat16  ? CacheFormat::kBf16
                             : records.dtype() == kFloat16 ? CacheFormat::kF16
                                                           : CacheFormat::kFp8;
  return {RecordSpec::Kind::kLatent, format, records.size(2), kValueWidth, width - kValueWidth};
}

HostCache view_cache(const MlaCall& call) {
  const Argument& records = call.records;
  return {call.spec,
          {records.at(), records.size(1), records.byte_stride(0), records.byte_stride(2),
           records.byte_stride(1)}};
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
  const MlaCall& call = problem.call;
  const Argument& q = call.q;
  const int heads = q.size(2);
  const Tensor queries = state.queries.view<float>(rows, heads * q.size(3)).split_heads(heads);
  const Tensor max_and_lse = state.per_head.view<float>(rows, heads * 2).split_heads(heads);
  const IndexTensor selection =
      state.per_key.view<int32_t>(rows, call.sparse ? call.table.size(2) : 0);
  ThreadPool& pool = state.backend->pool();

  Batch batch;
  std::vector<bool> empty(rows);
  for (int i = 0; i < rows; ++i) {
    const Keys keys =
        problem.keys_of((first + i) / q.size(1), (first + i) % q.size(1), selection.at(i));
    state.reserve(keys.count);
    add_row(batch, i, keys, !call.sparse);
    empty[i] = keys.count == 0;
  }
  pool.run_rows(rows * heads, q.size(3), [&](int i) {
    const int row = first + i / heads;
    q.widen(q.at(row / q.size(1), row % q.size(1), i % heads), queries.at(i / heads, i % heads));
  });

  const Tensor values = queries.columns(0, kValueWidth);
  const Tensor rotary = queries.columns(kValueWidth, q.size(3) - kValueWidth);
  state.backend->prepare(batch);
  state.backend->attend(view_cache(call), {0, static_cast<int>(batch.segments.size())},
                        {values, rotary, call.scale, selection, max_and_lse}, values);

  pool.run_rows(rows * heads, kValueWidth, [&](int i) {
    const int row = i / heads;
    const int head = i % heads;
    if (empty[row]) return problem.report(first + row, head, -INFINITY, INFINITY);
    const float log_sum = max_and_lse.at(row, head)[1];
    problem.report(first + row, head, max_and_lse.at(row, head)[0], log_sum);
    const float sink = call.sink ? load<float>(call.sink->at(head)) : -INFINITY;
    narrow({values.at(row, head), kValueWidth}, 1 / (1 + std::exp(sink - log_sum)), q.dtype(),
           out + (int64_t{first} * heads + i) * kValueWidth * 2);
  });
}

void attend(Operators::Impl& state, const Problem& problem, const Array& out) {
  const Argument& q = problem.call.q;
  const int rows = q.size(0) * q.size(1);
  const int step = std::clamp(kQueriesAtOnce / q.size(2), 1, 64);
  for (int first = 0; first < rows; first += step) {
    attend_rows(state, problem, first, std::min(step, rows - first),
                static_cast<std::byte*>(out.data));
  }
}

MlaCall dense_call(const Argument& q, const Argument& records, float scale,
                   const std::optional<Array>& block_table,
                   const std::optional<Array>& cache_seqlens, const DecodeOptions& options) {
  require(!options.attn_sink, "attn_sink goes only with indices");
  require(!options.topk_length, "topk_length goes only with indices");
  require(block_table.has_value(), "block_table is needed without indices");
  require(cache_seqlens.has_value(), "cache_seqlens is needed without indices");
  const Argument lengths("cache_seqlens", *cache_seqlens, {kInt32}, {q.size(0)});
  return {q,       records,       spec_of(records, q.size(3)),
          scale,   false,         block_table_of(*block_table, q.size(0)),
          lengths, options.causal};
}

MlaCall sparse_call(const Argument& q, const Argument& records, float scale, const Array& listed,
                    const DecodeOptions& options) {
  require(options.is_fp8_kvcache, "indices needs is_fp8_kvcache to be true");
  require(!options.causal, "causal must be false with indices");
  const Argument indices("indices", listed, {kInt32}, {q.size(0), q.size(1), "topk"});
  checked_product("indices", indices.size(2), 1);
  checked_product("k_cache", records.size(0), records.size(1));
  return {q,
          records,
          spec_of(records, q.size(3)),
          scale,
          true,
          indices,
          topk_length_of(options.topk_length, q.size(0)),
          false,
          sink_of(options.attn_sink, q.size(2))};
}

KeysOf read_pages(const MlaCall& call) {
  const PageTables tables(call.table, call.records.size(0), call.records.size(1));
  std::vector<Keys> sequences(call.q.size(0));
  for (int i = 0; i < call.q.size(0); ++i) {
    const int length =
        call.lengths.value().bounded(0, tables.most_tokens(), "the room in block_table", i);
    sequences[i] = {tables.of(i, length), length};
  }
  const int last = call.causal ? call.q.size(1) - 1 : 0;
  return [sequences = std::move(sequences), last](int sequence, int index, int32_t*) {
    const Keys& all = sequences[sequence];
    return Keys{all.pages, std::max(all.count - std::max(last - index, 0), 0)};
  };
}

int entries_used(const MlaCall& call, int index) {
  const int topk = call.table.size(2);
  return call.lengths ? call.lengths->bounded(0, topk, "the width of indices", index) : topk;
}

KeysOf read_slots(const MlaCall& call, std::span<const PageId> pages) {
  return [&call, pages](int sequence, int index, int32_t* selection) {
    const int slots = call.records.size(0) * call.records.size(1);
    Keys keys{pages};
    for (int i = 0, used = entries_used(call, sequence); i < used; ++i) {
      const int32_t slot = call.table.integer(sequence, index, i);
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

  const float scale = options.softmax_scale.value_or(1 / std::sqrt(static_cast<float>(width)));
  const MlaCall call = options.indices ? sparse_call(queries, records.with_dense_rows(), scale,
                                                     *options.indices, options)
                                       : dense_call(queries, records.with_dense_rows(), scale,
                                                    block_table, cache_seqlens, options);
  DecodeResult result{impl_->make_result(q.dtype, {queries.size(0), rows, heads, kValueWidth}),
                      impl_->make_result(kFloat32, {queries.size(0), heads, rows})};
  if (impl_->gpu) {
    impl_->gpu->attend(call, false, result.out, result.lse, nullptr);
    return result;
  }
  const auto report = [&](int64_t row, int head, float, float log_sum) {
    static_cast<float*>(result.lse.data)[(row / rows * heads + head) * rows + row % rows] = log_sum;
  };
  const KeysOf keys_of =
      call.sparse ? read_slots(call, impl_->pages_in_order(records.size(0))) : read_pages(call);
  attend(*impl_, {call, keys_of, report}, result.out);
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
  checked_product("indices", listed.size(2), 1);
  const MlaCall call{queries,
                     records.with_dense_rows(),
                     spec_of(records, queries.size(3)),
                     sm_scale,
                     true,
                     listed,
                     topk_length_of(topk_length, rows),
                     false,
                     sink_of(attn_sink, heads)};
  SparseResult result{impl_->make_result(q.dtype, {rows, heads, kValueWidth}),
                      impl_->make_result(kFloat32, {rows, heads}),
                      impl_->make_result(kFloat32, {rows, heads})};
  if (impl_->gpu) {
    impl_->gpu->attend(call, true, result.out, result.lse, &result.max_logits);
    return result;
  }

  const std::span<const PageId> pages = impl_->pages_in_order(1);
  const auto keys_of = [&](int, int row, int32_t* selection) {
    Keys keys{pages};
    for (int i = 0, used = entries_used(call, row); i < used; ++i) {
      const int32_t position = listed.integer(row, 0, i);
      if (position >= 0 && position < records.size(1)) selection[keys.count++] = position;
    }
    return keys;
  };
  const auto report = [&](int64_t row, int head, float largest, float log_sum) {
    static_cast<float*>(result.max_logits.data)[row * heads + head] = largest;
    static_cast<float*>(result.lse.data)[row * heads + head] = log_sum;
  };
  attend(*impl_, {call, keys_of, report}, result.out);
  return result;
}

}  // namespace abyssal::ops
