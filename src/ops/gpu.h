// The operators on a GPU. Shapes and types have been checked. Values are on the device and are
// never read back, so lengths are clamped, and pages or slots outside a cache are holes.
#pragma once

#include "backend/specs.h"
#include "ops/argument.h"

namespace abyssal::ops {

// The slots of a cache that each query attends to.
struct SlotList {
  Argument cache;
  Argument indices;                 // [batch, s_q, topk]
  std::optional<Argument> lengths;  // [batch]
};

struct MlaCall {
  Argument q;        // [batch, rows, heads, width]
  Argument records;  // [pages, page size, groups, bytes or width]
  RecordSpec spec;
  float scale;
  // Dense: the lengths are the sequences', and `table` is the block table. Sparse: they count the
  // entries in use, if given, and `table` has the indices.
  bool sparse;
  Argument table;
  std::optional<Argument> lengths;
  bool causal = false;
  std::optional<Argument> sink = {};
  bool v4 = false;  // The records are those of v4_records.h, and there may be more of them.
  std::optional<SlotList> extra = {};
};

// Which keys a row of the indexer scores.
struct KeyRanges {
  std::optional<Argument> starts = {};  // For each row, if they are not 0.
  // [batch], or with `per_row` one for each row. Without them, every sequence has `most_keys`.
  std::optional<Argument> key_lengths = {};
  bool per_row = false;
  bool key_totals = false;  // They are running totals, of keys that lie end to end.
  std::optional<Argument> query_lengths = {};
  bool query_totals = false;
  std::optional<Argument> block_table = {};  // Without it, a sequence's page is its number.
  bool causal = false;
  int most_keys = 0;
};

struct IndexerCall {
  Argument queries;  // [batch, rows, heads, width]
  Argument weights;
  KeyGrid keys;
  KeyRanges ranges;
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual void use(const CudaStream& stream) = 0;
  // Its contents are undefined.
  virtual Array make_result(DType dtype, std::vector<int64_t> shape, int row_alignment = 1) = 0;

  // `log_sums` and `largest` are [batch, heads, rows], where the latter is optional. With
  // `by_row`, every row counts as a sequence.
  virtual void attend(const MlaCall& call, bool by_row, const Array& out, const Array& log_sums,
                      const Array* largest) = 0;
  virtual void score(const IndexerCall& call, bool clean, bool packed, const Array& logits) = 0;
  virtual void select(const IndexerCall& call, const IndexerResult& result) = 0;
};

std::unique_ptr<Gpu> make_gpu(int ordinal);

}  // namespace abyssal::ops
