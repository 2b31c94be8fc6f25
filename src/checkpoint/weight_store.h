#pragma once

#include <span>
#include <string>
#include <unordered_map>

#include "abyssal/options.h"
#include "checkpoint/weight_plan.h"
#include "core/memory.h"
#include "core/thread_pool.h"

namespace abyssal {

class MappedWeights;
class Safetensors;

// Every packed weight of a model, in host memory.
//
// Weights that a device copies only pass through. Each is read when it is asked for, and is valid
// until the next such one is, so they never fill the RAM. That needs the plan and its source, and
// ends with finish_loading().
class WeightStore {
 public:
  using Stays = std::function<bool(const WeightSpec&)>;  // Unset: all do.

  using Pack = std::function<void(const PlannedWeight&, ThreadPool&, std::byte* out)>;

  // Packs those that stay now.
  WeightStore(const WeightPlan& plan, Pack pack, int threads, const Progress& progress,
              const Stays& stays = {});
  WeightStore(const WeightPlan& plan, WeightSource& source, int threads, const Progress& progress,
              const Stays& stays = {});
  // Maps a converted file, and waits until those that stay are in memory and checked. Only those
  // that pass through may be wider in the plan than in the file.
  WeightStore(const WeightPlan& plan, std::shared_ptr<const Safetensors> file, int threads,
              const Progress& progress, const Stays& stays = {});
  ~WeightStore();

  bool has(const std::string& name) const;
  PackedMatrix matrix(const std::string& name) const;
  std::span<const float> vector(const std::string& name) const;

  void finish_loading();

  // As in MappedWeights. Weights that were copied never fail.
  std::string failure() const;
  void require_unchanged();

 private:
  struct Loading;

  std::vector<const PlannedWeight*> index(const WeightPlan& plan, const Stays& stays);
  void return_borrowed() const;

  Mapping memory_;
  std::unique_ptr<MappedWeights> mapped_;  // In its place.
  std::unordered_map<std::string, PackedMatrix> weights_;
  std::unique_ptr<Loading> loading_;
};

}  // namespace abyssal
