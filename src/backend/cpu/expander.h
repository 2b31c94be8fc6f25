#pragma once

#include "backend/cpu/workers.h"
#include "backend/host/host_cache.h"

namespace abyssal::cpu {

// Turns one head's latent records into keys [key_up latent | rotary key] and values.
class Expander {
 public:
  static int64_t floats(int record_width, int expanded_width);

  Expander(const Workers& workers, int worker, const HostCache& cache, const PackedMatrix& key_up,
           const PackedMatrix& value_up, float* scratch);

  // Each result holds until the next call of the same function.
  KeyTile expand(const Segment& segment, int head, int first, int count) const;
  IntegerTile pack(const KeyTile& tile) const;

 private:
  float* record(int i) const { return records_ + i * record_stride_; }
  QuantizedBlock* blocks(int64_t i) const;
  void multiply(const PackedMatrix& weights, int head, int count, float* out) const;

  const Workers& workers_;
  int worker_;
  const HostCache& cache_;
  const PackedMatrix& key_up_;
  const PackedMatrix& value_up_;
  int value_offset_;
  int64_t record_stride_;
  int64_t stride_;
  float* records_;
  float* expanded_;
  QuantizedBlock* blocks_;
  float* packed_;
};

}  // namespace abyssal::cpu
