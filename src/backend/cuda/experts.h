// MLPs and mixtures of experts, as grouped products.
#pragma once

#include <array>

#include "backend/cuda/holdings.h"

namespace abyssal::cuda {

using MlpWeights = std::array<Weights, kMlpMatrices>;

// What products run with.
struct Workbench {
  const Stream& stream;
  Scratch scratch;
  uint32_t* arrivals;  // As in Product.
};

// A layer's routed experts, as a product finds them.
struct DeviceExperts {
  MlpWeights like;  // Those of any one of them. Their data is not used.
  float limit = INFINITY;
  Directory directory = nullptr;
  int count = 0;
};

int64_t mlp_scratch_bytes(const Limits& limits);

void run_mlp(Workbench bench, Tensor x, const Mlp& mlp, Tensor out);

bool have_layouts_of(const MlpWeights& one, const MlpWeights& other);
bool have_one_layout(std::span<const Mlp> experts);
// A Directory's entries. Throws unless the experts have one layout.
std::vector<const std::byte*> directory_of(std::span<const Mlp> experts);
MlpWeights weights_of(const Mlp& mlp);

// Experts between their two products. `work.routed` is not used.
class ActivatedExperts {
 public:
  ActivatedExperts(const Workbench& bench, const DeviceExperts& experts, const ExpertWork& work);

  void finish(const ExpertWork& work, Tensor out) const;

 private:
  Workbench bench_;
  Choices chosen_;
  MlpWeights weights_;
  Inputs x_;
  Grouping grouping_;
  Inputs hidden_;
};

}  // namespace abyssal::cuda
