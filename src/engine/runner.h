#pragma once

#include "abyssal/info.h"
#include "engine/drafter.h"
#include "engine/model_files.h"
#include "model/decoder.h"

namespace abyssal {

// A loaded model on its back end: batches in, logits out.
class Runner {
 public:
  Runner(const ModelSource& model, const Options& options, const Progress& progress);
  Runner(const ModelSource& model, const Options& options, std::unique_ptr<Backend> backend,
         const Progress& progress);
  ~Runner();

  const ModelInfo& info() const { return info_; }
  Backend& backend() const { return *backend_; }
  int pages() const;
  Drafter* drafter() const { return drafter_.get(); }  // May be null.

  // The reader is given indices into the batch's output rows.
  void run(const Batch& batch, const LogitsReader& reader);
  void fill_cache(const Batch& batch);

 private:
  Runner(ModelFiles files, const Options& options, std::unique_ptr<Backend> backend,
         const Progress& progress);

  std::unique_ptr<Backend> backend_;
  ModelInfo info_;
  std::unique_ptr<ExpertRunner> offloaded_;  // Null unless a GPU leaves experts in RAM.
  WeightStore weights_;
  Decoder decoder_;
  std::unique_ptr<Drafter> drafter_;
};

}  // namespace abyssal
