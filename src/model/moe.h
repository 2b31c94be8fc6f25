#pragma once

#include <optional>

#include "model/loader.h"

namespace abyssal {

class DenseMlp final : public Block {
 public:
  explicit DenseMlp(const Loader& weights) : mlp_(weights.mlp(INFINITY)) {}

  void forward(const Pass& pass, Tensor x, Tensor out) override { pass.ops.mlp(x, mlp_, out); }

 private:
  Mlp mlp_;
};

class MixtureOfExperts final : public Block {
 public:
  MixtureOfExperts(const ModelConfig& config, int layer, const Loader& weights);

  void forward(const Pass& pass, Tensor x, Tensor out) override;

 private:
  RouterSpec router_spec_;
  Range held_;
  ExpertRunner* runner_ = nullptr;  // Null: the routed experts are on the device.
  std::unique_ptr<Matrix> router_;
  Owned<float> router_bias_;
  Owned<int32_t> token_experts_;  // [vocabulary, experts per token], if it routes by token id.
  std::vector<Mlp> routed_;
  std::unique_ptr<Buffer> directory_;
  std::optional<Mlp> shared_;
};

}  // namespace abyssal
