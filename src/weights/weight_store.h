#pragma once

#include <string>
#include <unordered_map>

#include "abyssal/options.h"
#include "core/memory.h"
#include "core/tensor.h"
#include "core/thread_pool.h"
#include "weights/weight_plan.h"

namespace abyssal {

class MappedWeights;
class Safetensors;

// Brings each weight of a plan to its residence in RAM.
//
// Those that a device copies only pass through. Each is read when it is asked for, and is valid
// until the next such one is, so they never fill the RAM. That needs the plan and its source, and
// ends with finish_loading().
class WeightStore {
 public:
  // Both return once the weights that stay are in memory.
  WeightStore(const WeightPlan& plan, WeightSource& source, int threads, const Progress& progress);
  // From a converted file, whose checksums it checks. A mapped weight must be as the file has it.
  WeightStore(const WeightPlan& plan, std::shared_ptr<const Safetensors> file, int threads,
              const Progress& progress);
  ~WeightStore();

  bool is_in_ram(const std::string& name) const { return weights_.contains(name); }
  bool has(const std::string& name) const;
  PackedMatrix matrix(const std::string& name) const;
  View<const float> floats(const std::string& name) const;  // A vector is one row.

  void finish_loading();

  // As in MappedWeights. Weights that were copied never fail.
  std::string failure() const;
  void require_unchanged();

 private:
  struct Loading;

  void settle(const WeightPlan& plan);
  void return_borrowed() const;

  Mapping packed_;
  std::unique_ptr<MappedWeights> mapped_;
  std::unordered_map<std::string, PackedMatrix> weights_;
  std::unique_ptr<Loading> loading_;
};

}  // namespace abyssal
