#pragma once

#include <optional>

#include "model/loader.h"

namespace abyssal {

class DenseMlp final : public Block {
 public:
  explicit DenseMlp(const Loader& weights) : mlp_(weights.mlp(INFINITY)) {}

  void forward(const Pass& pass, const Norm& input, Tensor out) override;

 private:
  Mlp mlp_;
};

class MixtureOfExperts final : public Block {
 public:
  MixtureOfExperts(const ModelConfig& config, int layer, const Loader& weights);

  void forward(const Pass& pass, const Norm& input, Tensor out) override;

  // Whether it helps to call guess() with something like the next input, some time before that.
  bool takes_guesses() const { return on_disk_ != nullptr && !is_offloaded_; }
  void guess(const Pass& pass, const Norm& input) const {
    pass.ops.guess_experts(route(pass, input));
  }

 private:
  ExpertWork route(const Pass& pass, const Norm& input) const;

  RouterSpec router_spec_;
  int experts_per_token_;
  Range held_;
  bool is_for_cpu_ = false;    // The routed experts are in RAM or on disk,
  bool is_offloaded_ = false;  // and all else is on a GPU.
  ExpertSource* on_disk_;      // Null: they are in memory.
  std::unique_ptr<Matrix> router_;
  Owned<float> router_bias_;
  Owned<int32_t> token_experts_;  // [vocabulary, experts per token], if it routes by token id.
  std::vector<Mlp> routed_;
  std::unique_ptr<Buffer> directory_;
  std::optional<Mlp> shared_;
};

}  // namespace abyssal
