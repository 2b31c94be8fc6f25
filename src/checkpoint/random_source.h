#pragma once

#include "checkpoint/storage.h"
#include "checkpoint/weight_source.h"

namespace abyssal {

// Seeded random tensors, stored as the config says that the real ones are. It fills benchmark
// shapes, and stands in for shards that aren't there when only a plan is wanted.
class RandomSource final : public WeightSource {
 public:
  RandomSource(StorageConfig storage, int layers) : storage_(std::move(storage)), layers_(layers) {}

  std::unique_ptr<TensorReader> open(const Part& part, Role role) override;
  std::unique_ptr<RowReader> open_rows(const Part& part) override;
  std::string fingerprint() const override { return ""; }

 private:
  Encoding encoding_for(Role role) const;

  StorageConfig storage_;
  int layers_;
};

}  // namespace abyssal
