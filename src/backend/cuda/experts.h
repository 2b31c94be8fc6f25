// MLPs and mixtures of experts, as grouped products.
#pragma once

#include "backend/cuda/holdings.h"

namespace abyssal::cuda {

int64_t mlp_scratch_bytes(const Limits& limits);

void run_mlp(const Stream& stream, Scratch scratch, Tensor x, const Mlp& mlp, Tensor out);

// Product::directory's entries. Throws unless all experts have the same layouts.
std::vector<const std::byte*> directory_of(std::span<const Mlp> experts);

// The routed experts between their two products.
class ActivatedExperts {
 public:
  ActivatedExperts(const Stream& stream, Scratch scratch, const ExpertWork& work);

  void finish(const Stream& stream, const ExpertWork& work, Tensor out) const;

 private:
  Scratch scratch_;
  Grouping grouping_;
  Inputs hidden_;
};

}  // namespace abyssal::cuda
