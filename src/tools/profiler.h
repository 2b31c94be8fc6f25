#pragma once

#include "abyssal/benchmark.h"
#include "engine/model_runner.h"

namespace abyssal {

// The arithmetic ceiling of a product with such weights.
double product_peak(WeightFormat format, const Ceilings& ceilings);

// Times each operation of some passes, and counts the least that it had to read and to multiply.
class Profiler {
 public:
  Profiler(ModelRunner& runner, const Ceilings& ceilings);
  ~Profiler();

  void run(const Batch& batch, const LogitsReader& reader);  // As the runner's.
  std::vector<OperationProfile> results() const;             // The slowest first.

 private:
  class Timed;

  ModelRunner& runner_;
  std::unique_ptr<Timed> timed_;
};

}  // namespace abyssal
