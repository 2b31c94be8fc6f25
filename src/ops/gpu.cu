#include <cmath>

#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/kernels/indexer.h"
#include "backend/cuda/kernels/rows.h"
#include "backend/cuda/kernels/threads.h"
#include "ops/gpu.h"

namespace abyssal::ops {
namespace {

using cuda::Element;
using cuda::Operand;
using cuda::Row;

// KeyRanges, as a kernel takes it.
struct RowRule {
  const int32_t* starts;
  const int32_t* key_lengths;
  const int32_t* query_lengths;
  bool per_row;
  bool key_totals;
  bool query_totals;
  bool causal;
  int most_keys;
  int sequences;
  int rows_each;
  int table_step;  // From one sequence's table, or page, to the next one's.

  struct Extent {
    int first;
    int count;
  };

  __device__ static Extent between_totals(const int32_t* totals, int index, int most) {
    const int first = index > 0 ? min(max(totals[index - 1], 0), most) : 0;
    return {first, max(min(totals[index], most), first) - first};
  }

  __device__ int sequence_of(int row) const {
    if (!query_totals) return row / rows_each;
    int low = 0;
    for (int high = sequences - 1; low < high;) {
      const int middle = (low + high) / 2;
      if (query_lengths[middle] > row) {
        high = middle;
      } else {
        low = middle + 1;
      }
    }
    return low;
  }

  __device__ Row row(int index) const {
    if (sequences == 0) return {};
    const int sequence = sequence_of(index);
    Extent queries{sequence * rows_each, rows_each};
    if (query_totals) {
      queries = between_totals(query_lengths, sequence, rows_each);
    } else if (query_lengths != nullptr) {
      queries.count = min(max(query_lengths[sequence], 0), rows_each);
    }
    const int rank = index - queries.first;
    if (rank < 0 || rank >= queries.count) return {};

    Extent keys{sequence * table_step, most_keys};
    if (key_totals) {
      keys = between_totals(key_lengths, sequence, most_keys);
    } else if (key_lengths != nullptr) {
      keys.count = min(max(key_lengths[per_row ? index : sequence], 0), most_keys);
    }
    const int left = queries.count - rank;
    const int end = max(keys.count - (causal ? left - 1 : 0), 0);
    return {end, starts != nullptr ? min(max(starts[index], 0), end) : 0, keys.first, rank, left};
  }
};

void make_rows(const cuda::Stream& stream, const RowRule& rule, int count, Row* rows) {
  constexpr int kRun = 256;
  cuda::for_each_element(stream, ceil_div(count, kRun), 1, kRun,
                         [=] __device__(int run, int, int i) {
                           if (run * kRun + i < count)
                             rows[run * kRun + i] = rule.row(run * kRun + i);
                         });
}

void require_aligned(const char* name, int bytes, const void* data,
                     std::initializer_list<int64_t> strides = {}) {
  uint64_t bits = reinterpret_cast<uintptr_t>(data);
  for (const int64_t stride : strides) bits |= stride;
  require(bits % bytes == 0, "on a GPU, the address and the strides of ", name,
          " must be multiples of ", bytes, " bytes");
}

template <typename T>
T* contents(const Argument& argument) {
  require(argument.contiguous(), "on a GPU, ", argument.name(), " must be contiguous");
  require_aligned(argument.name(), 4, argument.at());
  return reinterpret_cast<T*>(argument.at());
}

template <typename T>
T* contents(const std::optional<Argument>& argument) {
  return argument ? contents<T>(*argument) : nullptr;
}

Element element_of(DType dtype) {
  if (dtype == DType::kFloat32) return Element::kF32;
  if (dtype == DType::kBFloat16) return Element::kBf16;
  return dtype == DType::kFloat16 ? Element::kF16 : Element::kFp8;
}

Operand dense(void* data, DType dtype, int heads, int width) {
  return {data, element_of(dtype), width, int64_t{heads} * width, width};
}

cuda::Pages pages_in(const Argument& records, bool v4) {
  require_aligned(
      records.name(), 16, records.at(),
      {records.stride_used(0), v4 ? 0 : records.stride_used(1), records.stride_used(2)});
  const cuda::Pages pages{records.at(),
                          records.size(1) > 0 ? records.size(0) : 0,
                          std::max(records.size(1), 1),
                          records.byte_stride(0),
                          records.byte_stride(1),
                          records.byte_stride(2)};
  return v4 ? cuda::Records::of_flash_mla_v4(pages).pages : pages;
}

cuda::Records records_in(const MlaCall& call, const cuda::Pages& pages) {
  if (call.v4) return cuda::Records::of_flash_mla_v4(pages);
  return {call.spec, RecordLayout(call.spec), pages};
}

class CudaOperators final : public Gpu {
 public:
  explicit CudaOperators(int ordinal) : device_(ordinal) {}

  void use(const CudaStream& stream) override { given_ = stream; }

  Array make_result(DType dtype, std::vector<int64_t> shape, int row_alignment) override {
    return ops::make_result(dtype, std::move(shape), row_alignment,
                            [&](int64_t bytes) { return allocate(bytes); });
  }

  void attend(const MlaCall& call, bool by_row, const Array& out, const Array& log_sums,
              const Array* largest) override {
    const Argument& q = call.q;
    const Argument& records = call.records;
    const int count = q.size(0) * q.size(1);
    const int heads = q.size(2);
    const int rows_each = by_row ? 1 : q.size(1);
    checked_product("q", count, heads);
    const cuda::Pages pages = pages_in(records, call.v4);
    const int most_keys =
        call.sparse ? call.table.size(2) : PageTables(call.table, 0, records.size(1)).most_tokens();
    if (!call.sparse) checked_product("block_table", q.size(0), call.table.size(1));
    if (count == 0) return;

    Workspace work(*this, 2 * count, cuda::attention_scratch_bytes(device_, count));
    const auto rows_in = [&](Row* rows, const std::optional<Argument>& lengths, int most) {
      make_rows(stream(),
                {nullptr, contents<int32_t>(lengths), nullptr, false, false, false, call.causal,
                 most, count / rows_each, rows_each, call.sparse ? 0 : call.table.size(1)},
                count, rows);
      return cuda::Rows{rows, count, rows_each,
                        call.sparse ? nullptr : contents<int32_t>(call.table)};
    };
    const auto listed = [&](const Argument& indices) {
      return IndexTensor::contiguous(contents<int32_t>(indices), count, indices.size(2));
    };
    const cuda::Records cache = records_in(call, pages);
    const cuda::Rows rows = rows_in(work.rows, call.lengths, most_keys);
    const IndexTensor selection = call.sparse ? listed(call.table) : IndexTensor();
    cuda::Attention attention{
        cache,
        rows,
        heads,
        dense(contents<void>(q), q.dtype(), heads, q.size(3)),
        {},
        dense(out.data, q.dtype(), heads, call.spec.first_width),
        call.scale,
        selection,
        contents<float>(call.sink),
        {largest != nullptr ? static_cast<float*>(largest->data) : nullptr,
         static_cast<float*>(log_sums.data), rows_each, int64_t{heads} * rows_each, rows_each}};
    if (call.extra) {
      // The window's tiles are all taken, however few keys it has. So the first list, which is
      // short, goes there.
      const SlotList& extra = *call.extra;
      attention.window = {pages, rows, most_keys, selection};
      attention.cache.pages = pages_in(extra.cache, true);
      attention.rows = rows_in(work.rows + count, extra.lengths, extra.indices.size(2));
      attention.selection = listed(extra.indices);
    }
    cuda::attend(stream(), work.scratch, attention);
  }

  void score(const IndexerCall& call, bool clean, bool packed, const Array& logits) override {
    const int count = row_count(call);
    Workspace work(*this, count, cuda::scoring_scratch_bytes(count));
    const Tensor out{static_cast<float*>(logits.data), count, 1, static_cast<int>(logits.shape[1]),
                     logits.strides[0]};
    const cuda::Scoring scoring = scoring_of(call, work.rows);
    if (clean) cuda::fill(stream(), -INFINITY, out);
    cuda::score_keys(stream(), work.scratch, scoring, out, packed);
  }

  void select(const IndexerCall& call, const IndexerResult& result) override {
    const int count = row_count(call);
    const auto wanted = static_cast<int>(result.indices.shape.back());
    const bool with_values = result.values.shape.size() > 1;
    Workspace work(*this, count, cuda::selection_scratch_bytes(count, call.ranges.most_keys));
    cuda::select_keys(
        stream(), work.scratch, scoring_of(call, work.rows), call.ranges.most_keys,
        {IndexTensor::contiguous(static_cast<int32_t*>(result.indices.data), count, wanted), true,
         with_values ? dense(result.values.data, result.values.dtype, 1, wanted) : Operand()});
  }

 private:
  // Each call takes its own, so calls on different streams and in captured graphs never collide.
  struct Workspace {
    Workspace(CudaOperators& operators, int count, int64_t scratch_bytes)
        : bytes(scratch_bytes + count * int64_t{sizeof(Row)}),
          memory(operators.allocate(bytes)),
          scratch(static_cast<std::byte*>(memory.get()), bytes),
          rows(scratch.take<Row>(count)) {}

    int64_t bytes;
    std::shared_ptr<void> memory;
    cuda::Scratch scratch;
    Row* rows;
  };

  cuda::Stream stream() const { return {device_, static_cast<cudaStream_t>(given_.handle)}; }

  std::shared_ptr<void> allocate(int64_t bytes) const {
    return given_.allocate ? given_.allocate(bytes) : stream().allocate(bytes);
  }

  static int row_count(const IndexerCall& call) {
    return call.queries.size(0) * call.queries.size(1);
  }

  cuda::Scoring scoring_of(const IndexerCall& call, Row* rows) const {
    const auto& [queries, weights, grid, ranges] = call;
    const int heads = queries.size(2);
    const int width = queries.size(3);
    const auto pages_of = [&, &keys = grid](const TokenGrid& part, int alignment) {
      require_aligned(
          "the keys", alignment, part.data,
          {keys.pages > 1 ? part.page_stride : 0, keys.page_tokens > 1 ? part.token_stride : 0});
      return cuda::Pages{const_cast<std::byte*>(part.data), keys.page_tokens > 0 ? keys.pages : 0,
                         std::max(keys.page_tokens, 1), part.page_stride, part.token_stride};
    };
    const cuda::Scoring scoring{
        {element_of(grid.dtype), width, pages_of(grid.keys, 16), pages_of(grid.scales, 4)},
        {rows, row_count(call), queries.size(1), contents<int32_t>(ranges.block_table)},
        heads,
        dense(contents<void>(queries), queries.dtype(), heads, width),
        dense(contents<void>(weights), weights.dtype(), 1, heads)};
    const int table_step = ranges.block_table ? ranges.block_table->size(1) : ranges.starts ? 0 : 1;
    const int sequences = ranges.query_totals ? ranges.query_lengths->size(0) : queries.size(0);
    checked_product("block_table", sequences, table_step);
    make_rows(stream(),
              {contents<int32_t>(ranges.starts), contents<int32_t>(ranges.key_lengths),
               contents<int32_t>(ranges.query_lengths), ranges.per_row, ranges.key_totals,
               ranges.query_totals, ranges.causal, ranges.most_keys, sequences, queries.size(1),
               table_step},
              row_count(call), rows);
    return scoring;
  }

  cuda::Card device_;
  CudaStream given_;
};

}  // namespace

std::unique_ptr<Gpu> make_gpu(int ordinal) { return std::make_unique<CudaOperators>(ordinal); }

}  // namespace abyssal::ops
