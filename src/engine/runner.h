#pragma once

#include "abyssal/info.h"
#include "engine/dispatcher.h"
#include "engine/drafter.h"
#include "engine/model_files.h"

namespace abyssal {

// A loaded model on its back end: batches in, logits out.
class Runner {
 public:
  enum class Part : uint8_t { kLead, kFollow };  // Only rank 0 leads.

  Runner(const ModelSource& model, const Options& options, const Progress& progress,
         Part part = Part::kLead);
  Runner(const ModelSource& model, const Options& options, std::unique_ptr<Backend> backend,
         const Progress& progress, Part part = Part::kLead);
  ~Runner();

  const ModelInfo& info() const { return info_; }
  Backend& backend() const { return *backend_; }
  int pages() const;
  std::string failure() const;                         // As Engine's.
  Drafter* drafter() const { return drafter_.get(); }  // May be null.

  // The reader is given indices into the batch's output rows.
  void run(const Batch& batch, const LogitsReader& reader);
  void fill_cache(const Batch& batch);
  void follow() { dispatcher_.follow(); }

 private:
  Runner(ModelFiles files, const Options& options, std::unique_ptr<Backend> backend,
         const Progress& progress);

  std::shared_ptr<Ranks> ranks_;
  Job* job_;  // Null for a rank that is alone.
  std::unique_ptr<Backend> backend_;
  ModelInfo info_;
  std::unique_ptr<Communicator> communicator_;
  std::unique_ptr<ExpertRunner> offloaded_;  // Null unless a GPU leaves experts in RAM.
  WeightStore weights_;
  Decoder decoder_;
  Dispatcher dispatcher_{decoder_, weights_, *backend_, *communicator_, job_};
  std::unique_ptr<Drafter> drafter_;
};

}  // namespace abyssal
