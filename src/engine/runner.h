#pragma once

#include <functional>
#include <span>

#include "abyssal/info.h"
#include "engine/model_files.h"
#include "model/decoder.h"

namespace abyssal {

// A loaded model on its back end: batches in, logits out.
class Runner {
 public:
  // Given an index into the batch's output rows, and that row's logits.
  using LogitsSink = std::function<void(int output, std::span<const float> logits)>;

  Runner(const ModelSource& model, const Options& options, const Progress& progress);

  const ModelInfo& info() const { return info_; }
  int pages() const;

  void run(const Batch& batch, const LogitsSink& sink);
  void fill_cache(const Batch& batch);

 private:
  Runner(const ModelFiles& files, const Options& options, const Progress& progress);

  std::unique_ptr<Backend> backend_;
  ModelInfo info_;
  WeightStore weights_;
  Decoder decoder_;
  std::vector<float> logits_;
};

}  // namespace abyssal
