#pragma once

#include <span>
#include <string>
#include <unordered_map>

#include "abyssal/options.h"
#include "checkpoint/weight_plan.h"
#include "core/file.h"
#include "core/memory.h"

namespace abyssal {

// Every packed weight of a model, in host memory.
class WeightStore {
 public:
  // Packs them now.
  WeightStore(const WeightPlan& plan, WeightSource& source, int threads, const Progress& progress);
  // Maps a converted file, and waits until all of it is in memory.
  WeightStore(const WeightPlan& plan, const File& file, int threads, const Progress& progress);

  PackedMatrix matrix(const std::string& name) const { return weights_.at(name); }
  std::span<const float> vector(const std::string& name) const;

 private:
  void index(const WeightPlan& plan);

  Mapping memory_;
  std::unordered_map<std::string, PackedMatrix> weights_;
};

}  // namespace abyssal
