#pragma once

#include "abyssal/info.h"
#include "backend/backend.h"
#include "engine/disk/cache.h"
#include "engine/dispatcher.h"
#include "engine/drafter.h"
#include "load/plan.h"

namespace abyssal {

// A loaded model on its device: batches in, logits out.
class ModelRunner {
 public:
  enum class Part : uint8_t { kLead, kFollow };  // Only rank 0 leads.

  // If this throws, the other ranks are told.
  ModelRunner(const ModelSource& model, const Options& options, const Progress& progress,
              Part part = Part::kLead);
  // A null `backend` is the one that the settings name.
  ModelRunner(const ModelSource& model, const Settings& settings, const Progress& progress,
              std::unique_ptr<Backend> backend = {});
  ~ModelRunner();

  const ModelInfo& info() const { return info_; }
  const Paging& paging() const { return paging_; }
  const Capacity& capacity() const { return capacity_; }
  std::string failure() const;                                   // As Engine's.
  disk::Cache* disk_cache() const { return disk_cache_.get(); }  // May be null.
  ExpertReads expert_reads() const;
  Drafter* drafter() const { return drafter_.get(); }  // May be null.
  int draft_rows() const { return draft_rows_; }       // As the plan's.
  // Whether a position's records depend on the token after it, as an MTP layer's do.
  bool caches_next_token() const { return decoder_->draft_layer() != nullptr; }

  // The reader is given indices into the batch's output rows.
  void run(const Batch& batch, const LogitsReader& reader);
  void follow() { dispatcher_->follow(); }

  // For benchmarks.
  Device& device() const { return *device_; }
  Communicator& communicator() const { return *communicator_; }
  void instrument(Instrument* instrument) { dispatcher_->instrument(instrument); }
  void write_random_kv(const Batch& batch);

 private:
  void load(const LoadPlan& plan, ModelFiles& files, const Settings& settings,
            const Progress& progress);

  // Each outlives those below it.
  std::shared_ptr<Ranks> ranks_;
  ProcessGroup* group_;  // Null for a rank that is alone.
  std::unique_ptr<Device> device_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<WeightSource> source_;  // Null unless weights stay in its files.
  std::optional<WeightStore> weights_;
  std::optional<Decoder> decoder_;
  std::unique_ptr<disk::Cache> disk_cache_;
  std::optional<Dispatcher> dispatcher_;
  std::unique_ptr<Drafter> drafter_;
  ModelInfo info_;
  Paging paging_;
  Capacity capacity_;
  int draft_rows_ = 0;
};

}  // namespace abyssal
