// The format and place of every weight, settled before any of them is read.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "checkpoint/weight_source.h"
#include "core/packed_matrix.h"

namespace abyssal {

struct PlannedWeight {
  WeightSpec spec;
  MatrixLayout layout;  // A vector has no columns, and is plain floats.
  int64_t offset = 0;

  // Always whole cache lines, so that weights can lie end to end.
  int64_t bytes() const {
    return round_up(spec.role == Role::kVector ? spec.elements() * 4 : layout.bytes(), 64);
  }
};

struct WeightPlan {
  std::vector<PlannedWeight> weights;
  std::string label;  // The `weights` option that it amounts to.
  int64_t bytes = 0;

  void add(WeightSpec spec, WeightFormat format, int scale_group);
};

// Without a `wanted` format, every weight keeps its published one.
WeightPlan plan_weights(std::vector<WeightSpec> table, WeightSource& source,
                        std::optional<WeightFormat> wanted);

}  // namespace abyssal
