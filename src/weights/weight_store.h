#pragma once

#include <string>
#include <unordered_map>

#include "abyssal/options.h"
#include "core/memory.h"
#include "core/tensor.h"
#include "weights/expert_store.h"
#include "weights/row_store.h"

namespace abyssal {

class CheckedFile;
class MappedWeights;
class Safetensors;

struct LoadSettings {
  int threads = 1;
  Progress progress = {};
  ExpertPools pools = {};  // For a plan with streamed weights.
  ReadBuffer::Way way = ReadBuffer::Way::kCached;
};

// Brings each weight of a plan to its residence in RAM.
//
// Those that a device copies only pass through. Each is read when it is asked for, and is valid
// until the next such one is, so they never fill the RAM. That needs the plan and its source, and
// ends with finish_loading(). Those that stay in their files need the source for good.
class WeightStore {
 public:
  // Both return once the weights that stay are in memory.
  WeightStore(const WeightPlan& plan, WeightSource& source, const LoadSettings& settings = {});
  // From a converted file, whose checksums it checks. A mapped weight must be as the file has it.
  WeightStore(const WeightPlan& plan, std::shared_ptr<const Safetensors> file,
              const LoadSettings& settings);
  ~WeightStore();

  bool is_for_cpu(const std::string& name) const { return weights_.contains(name); }
  bool has(const std::string& name) const;
  PackedMatrix matrix(const std::string& name) const;        // A streamed one has no data.
  View<const float> floats(const std::string& name) const;   // A vector is one row.
  ExpertStore* streamed() const { return streamed_.get(); }  // Null if no weight is.
  RowStore* tables() const { return tables_.get(); }         // Null if the model has none.

  void finish_loading();
  // Ends all reads from the files, and throws if one that the pass needed has failed.
  void end_pass();

  // As in MappedWeights and the two stores. Weights that were copied never fail.
  std::string failure() const;
  void require_unchanged();

 private:
  struct Loading;

  using OpenTable = std::function<RowTable(const PlannedWeight& weight)>;

  void settle(const WeightPlan& plan, const OpenWeight& open, const OpenTable& open_table,
              const LoadSettings& settings);
  void load_table(RowTable& table, std::byte* memory);
  void return_borrowed() const;

  std::shared_ptr<const Safetensors> file_;
  std::unique_ptr<CheckedFile> unmapped_;
  std::unique_ptr<MappedWeights> mapped_;
  Mapping packed_;
  std::unique_ptr<ExpertStore> streamed_;
  std::unique_ptr<RowStore> tables_;
  std::unordered_map<std::string, PackedMatrix> weights_;
  std::unique_ptr<Loading> loading_;
};

}  // namespace abyssal
