#pragma once

#include "backend/cpu/inputs.h"
#include "backend/host/host_index_cache.h"

namespace abyssal::cpu {

// Operations::select. Rows are scored a few at a time, which bounds the scratch by the context
// alone, and each page of keys is read once for all of them.
class Indexer {
 public:
  Indexer(const Workers& workers, Inputs& inputs) : workers_(workers), inputs_(inputs) {}

  static int64_t scratch_bytes(const Limits& limits);
  static int64_t worker_floats(const Limits& limits);
  void reserve(const Limits& limits);

  void score(const KeyRun& run, Tensor queries, Tensor head_weights, Tensor out);
  void select(const IndexKeys& keys, std::span<const Segment> segments, Tensor queries,
              Tensor head_weights, const Candidates& candidates, IndexTensor out);

 private:
  static int stride_for(const Limits& limits);
  // Only where is_wanted(row, tile).
  template <typename IsWanted>
  void score(const KeyRun& run, Tensor queries, Tensor head_weights, Tensor out,
             const IsWanted& is_wanted);
  // For the staged rows from `first_row` on.
  void score_tile(const PackedMatrix& keys, int first_row, Tensor head_weights, Tensor out,
                  int worker) const;

  const Workers& workers_;
  Inputs& inputs_;
  int stride_ = 0;
  Mapping scores_;
};

}  // namespace abyssal::cpu
