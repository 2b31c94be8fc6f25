#pragma once

#include <vector>

#include "checkpoint/config.h"

namespace abyssal {

// The rotation of each pair at a position. Frequencies and angles are rounded to float32 where
// transformers rounds them, since models were trained on those values.
class Rope {
 public:
  explicit Rope(const RopeConfig& config);

  // Writes the cosines of all pairs, then their sines.
  void angles(int position, float* out) const;

 private:
  std::vector<float> frequencies_;
  float amplitude_;
};

}  // namespace abyssal
