#pragma once

#include "backend/cpu/inputs.h"
#include "backend/host/host_index_cache.h"

namespace abyssal::cpu {

// Backend::select. Rows are scored a few at a time, which bounds the scratch by the context alone,
// and each page of keys is read once for all of them.
class Indexer {
 public:
  Indexer(const Workers& workers, Inputs& inputs) : workers_(workers), inputs_(inputs) {}

  static int64_t scratch_bytes(const Limits& limits);
  void reserve(const Limits& limits);

  void select(const HostIndexCache& keys, std::span<const Segment> segments, Tensor queries,
              Tensor head_weights, IndexTensor out);

 private:
  static int64_t stride_for(const Limits& limits);
  float* scores(int index) const { return scores_.as<float>() + index * stride_; }
  // `head_weights` has just the rows to score, of which the first is `first_row` of the batch.
  void score_page(const PackedMatrix& keys, int page, int first_row, Tensor head_weights,
                  int worker) const;

  const Workers& workers_;
  Inputs& inputs_;
  int64_t stride_ = 0;
  Mapping scores_;
};

}  // namespace abyssal::cpu
