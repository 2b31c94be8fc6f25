// FlashMLA's operators: their arguments, and the keys that those give to each query.
#include <cmath>

#include "ops/argument.h"
#include "ops/attending.h"
#include "ops/operators.h"
#include "ops/v4_records.h"

namespace abyssal::ops {
namespace {

using enum DType;

constexpr int kKeyWidth = 576;
constexpr int kFp8RowBytes = 656;
constexpr int kGatheredPerThread = 1024;  // V4's records: 1 MiB, about a core's L2.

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

std::function<HostCache()> in_place(const MlaCall& call) {
  return [&call] {
    const Argument& records = call.records;
    return HostCache(call.spec, RecordGrid{records.at(), records.size(1), records.byte_stride(0),
                                           records.byte_stride(2), records.byte_stride(1)});
  };
}

Argument cache_of(const Array& k_cache, const Argument& q, const DecodeOptions& options) {
  if (!options.is_fp8_kvcache) {
    require(element_bytes(k_cache.dtype) > 1, "an 8-bit k_cache needs is_fp8_kvcache");
    return Argument("k_cache", k_cache, {q.dtype()}, {"pages", "page size", "h_kv", q.size(3)})
        .with_dense_rows();
  }
  const int bytes = q.size(3) == kKeyWidth ? kFp8RowBytes : kV4TokenBytes;
  require(k_cache.shape.empty() || k_cache.shape.back() == bytes, "with is_fp8_kvcache and q ",
          q.size(3), " wide, k_cache must have ", bytes, " bytes for each token");
  if (bytes == kFp8RowBytes) {
    return Argument("k_cache", k_cache, {kUInt8, kInt8, kFloat8E4M3},
                    {"pages", "page size", 1, bytes})
        .with_dense_rows();
  }
  require(options.indices.has_value(), "a k_cache of ", bytes,
          " bytes for each token needs indices");
  return v4_cache_of("k_cache", k_cache);
}

std::optional<Argument> sink_of(const std::optional<Array>& sink, int heads) {
  if (!sink) return std::nullopt;
  return Argument("attn_sink", *sink, {kFloat32}, {heads});
}

std::optional<Argument> topk_length_of(const char* name, const std::optional<Array>& lengths,
                                       int count) {
  if (!lengths) return std::nullopt;
  return Argument(name, *lengths, {kInt32}, {count});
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
          topk_length_of("topk_length", options.topk_length, q.size(0)),
          false,
          sink_of(options.attn_sink, q.size(2))};
}

std::optional<SlotList> extra_list(const MlaCall& call, const DecodeOptions& options) {
  if (!options.extra_k_cache) {
    require(!options.extra_indices_in_kvcache, "extra_indices_in_kvcache needs extra_k_cache");
    require(!options.extra_topk_length, "extra_topk_length needs extra_k_cache");
    return std::nullopt;
  }
  require(call.v4,
          "extra_k_cache goes only with DeepSeek V4's form: indices, is_fp8_kvcache and q ",
          kValueWidth, " wide");
  require(options.extra_indices_in_kvcache.has_value(),
          "extra_k_cache needs extra_indices_in_kvcache");
  const Argument cache = v4_cache_of("extra_k_cache", *options.extra_k_cache);
  checked_product(cache.name(), cache.size(0), cache.size(1));
  const Argument indices("extra_indices_in_kvcache", *options.extra_indices_in_kvcache, {kInt32},
                         {call.q.size(0), call.q.size(1), "extra topk"});
  require(indices.size(2) <= kMaxKeys - call.table.size(2), "indices and ", indices.name(),
          " together must be at most ", kMaxKeys, " wide");
  return SlotList{cache, indices,
                  topk_length_of("extra_topk_length", options.extra_topk_length, call.q.size(0))};
}

KeySource read_pages(const MlaCall& call) {
  const PageTables tables(call.table, call.records.size(0), call.records.size(1));
  std::vector<Keys> sequences(call.q.size(0));
  for (int i = 0; i < call.q.size(0); ++i) {
    const int length =
        call.lengths.value().bounded(0, tables.most_tokens(), "the room in block_table", i);
    sequences[i] = {tables.of(i, length), length};
  }
  const int last = call.causal ? call.q.size(1) - 1 : 0;
  auto keys_of = [sequences = std::move(sequences), last](int sequence, int index, int32_t*) {
    const Keys& all = sequences[sequence];
    return Keys{all.pages, std::max(all.count - std::max(last - index, 0), 0)};
  };
  return {std::move(keys_of), in_place(call)};
}

int entries_used(const Argument& indices, const std::optional<Argument>& lengths, int index) {
  const int topk = indices.size(2);
  return lengths ? lengths->bounded(0, topk, "the width of its indices", index) : topk;
}

template <typename Take>
void for_each_slot(const SlotList& list, int sequence, int index, const Take& take) {
  const int slots = list.cache.size(0) * list.cache.size(1);
  for (int i = 0, used = entries_used(list.indices, list.lengths, sequence); i < used; ++i) {
    const int32_t slot = list.indices.integer(sequence, index, i);
    require(slot >= -1 && slot < slots, list.indices.name(), "[", sequence, ", ", index, ", ", i,
            "] is ", slot, ", but must be -1 or one of ", list.cache.name(), "'s ", slots,
            " slots");
    if (slot >= 0) take(slot);
  }
}

KeySource read_slots(Operators::Impl& state, const MlaCall& call) {
  const SlotList list{call.records, call.table, call.lengths};
  const std::span<const PageId> pages = state.pages_in_order(call.records.size(0));
  const auto keys_of = [list, pages](int sequence, int index, int32_t* selection) {
    Keys keys{pages};
    for_each_slot(list, sequence, index, [&](int slot) { selection[keys.count++] = slot; });
    return keys;
  };
  return {keys_of, in_place(call), call.table.size(2)};
}

// One softmax spans both of V4's caches, so a row's records are gathered into one.
KeySource gather_slots(Operators::Impl& state, const MlaCall& call) {
  const std::optional<SlotList>& extra = call.extra;
  std::vector<SlotList> lists{{call.records, call.table, call.lengths}};
  if (extra) lists.push_back(*extra);
  const auto records = std::make_shared<V4Records>();
  const auto keys_of = [lists, records, pages = state.pages_in_order(1)](int sequence, int index,
                                                                         int32_t* selection) {
    Keys keys{pages};
    for (const SlotList& list : lists) {
      for_each_slot(list, sequence, index,
                    [&](int slot) { selection[keys.count++] = records->add(list.cache, slot); });
    }
    return keys;
  };
  const int width = call.table.size(2) + (extra ? extra->indices.size(2) : 0);
  return {keys_of, [records, &state] { return records->gather(state); }, width,
          kGatheredPerThread * state.backend->pool().size() / std::max(width, 1)};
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
  const Argument records = cache_of(k_cache, queries, options);
  require(records.size(2) > 0 && heads % records.size(2) == 0, "k_cache has ", records.size(2),
          " heads, which doesn't divide the ", heads, " of q");

  const float scale = options.softmax_scale.value_or(1 / std::sqrt(static_cast<float>(width)));
  MlaCall call = options.indices
                     ? sparse_call(queries, records, scale, *options.indices, options)
                     : dense_call(queries, records, scale, block_table, cache_seqlens, options);
  call.v4 = options.is_fp8_kvcache && width == kValueWidth;
  call.extra = extra_list(call, options);
  DecodeResult result{impl_->make_result(q.dtype, {queries.size(0), rows, heads, kValueWidth}),
                      impl_->make_result(kFloat32, {queries.size(0), heads, rows})};
  if (impl_->gpu) {
    impl_->gpu->attend(call, false, result.out, result.lse, nullptr);
    return result;
  }
  const auto report = [&](int64_t row, int head, float, float log_sum) {
    static_cast<float*>(result.lse.data)[(row / rows * heads + head) * rows + row % rows] = log_sum;
  };
  const KeySource source = call.v4       ? gather_slots(*impl_, call)
                           : call.sparse ? read_slots(*impl_, call)
                                         : read_pages(call);
  attend(*impl_, call, source, report, result.out);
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
                     topk_length_of("topk_length", topk_length, rows),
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
    for (int i = 0, used = entries_used(listed, call.lengths, row); i < used; ++i) {
      const int32_t position = listed.integer(row, 0, i);
      if (position >= 0 && position < records.size(1)) selection[keys.count++] = position;
    }
    return keys;
  };
  const auto report = [&](int64_t row, int head, float largest, float log_sum) {
    static_cast<float*>(result.max_logits.data)[row * heads + head] = largest;
    static_cast<float*>(result.lse.data)[row * heads + head] = log_sum;
  };
  attend(*impl_, call, {keys_of, in_place(call), listed.size(2)}, report, result.out);
  return result;
}

}  // namespace abyssal::ops
