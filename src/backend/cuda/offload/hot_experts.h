#pragma once

#include "backend/cuda/offload/hot_set.h"
#include "backend/cuda/offload/layer.h"

namespace abyssal::cuda {

// The device's copies of the experts that are chosen most.
//
// Kernels find them through the layers' directories, which are rewritten in place between steps, so
// graphs stay valid. A slot that changes hands is in no directory for one step, while the link
// fills it. Nothing depends on how long that takes, so the same steps give the same bits.
class HotExperts {
 public:
  // At first each layer has its first few. This sets their directories.
  HotExperts(const Stream& main, Uploader& uploader, Link& link,
             std::span<OffloadedLayer* const> layers, int64_t room);

  // These two are for whoever runs a layer's turn.
  bool has(const OffloadedLayer& layer, int expert) const {
    return entries_[layer.first + expert][0] != nullptr;
  }
  void count(const OffloadedLayer& layer, std::span<const int> choices, int rows);

  // No turn may be under way. Returns the bytes that it has begun to send.
  int64_t start_step(int rows);

 private:
  const OffloadedLayer& layer_with(int expert) const;
  int64_t send_to(int slot);
  void list_arrivals();

  const Stream& main_;
  Uploader& uploader_;
  Link& link_;
  std::span<OffloadedLayer* const> layers_;
  HotSet set_;
  Memory slots_;
  std::vector<std::array<const std::byte*, kMlpMatrices>> entries_;  // Of all directories.
  Memory directories_;
  std::vector<int> arriving_;  // Slots.
  int misses_ = 0;             // Experts that were chosen and not here, since the step began.
};

}  // namespace abyssal::cuda
