#pragma once

#include "model/block.h"
#include "model/rope.h"

namespace abyssal {

// The fixed buffers of a forward pass, and the batch that they are prepared for. The model and its
// draft layer take turns in one.
class Workspace {
 public:
  Workspace(const ModelConfig& config, Backend& backend, int rows);

  // The batch must outlive the pass.
  void prepare(const Batch& batch);

  const ModelConfig& config() const { return config_; }
  Backend& backend() const { return backend_; }
  const Activations& activations() const { return activations_; }
  const Batch& batch() const { return *batch_; }
  Pass pass() const;

 private:
  ModelConfig config_;
  Backend& backend_;
  Rope rope_;
  std::unique_ptr<Buffer> memory_;
  Activations activations_;

  const Batch* batch_ = nullptr;
  std::vector<Run> runs_;
  std::vector<float> angles_;
};

}  // namespace abyssal
