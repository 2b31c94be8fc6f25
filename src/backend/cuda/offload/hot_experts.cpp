#include "backend/cuda/offload/hot_experts.h"

#include <algorithm>
#include <utility>

namespace abyssal::cuda {
namespace {

// A step swaps at most one expert for so many that the last one missed. Then the link is done
// before the CPU is, and a thread that has to copy them itself loses little.
constexpr int kMissesPerSwap = 8;
constexpr int kMissesPerUnpinnedSwap = 32;
constexpr int kMostSwapsPerLayer = 2;      // On average. A prompt misses nearly everything.
constexpr int kMostRowsBesideSwaps = 256;  // A longer step needs the link itself.

HotSet even_set(std::span<OffloadedLayer* const> layers, int64_t room) {
  std::vector<int64_t> sizes;
  for (const OffloadedLayer* layer : layers)
    sizes.resize(sizes.size() + layer->experts.size(), layer->expert_bytes);
  std::vector<int> order;
  for (int expert = 0; order.size() < sizes.size(); ++expert) {
    for (const OffloadedLayer* layer : layers) {
      if (expert < layer->device.count) order.push_back(layer->first + expert);
    }
  }
  return {std::move(sizes), order, room};
}

}  // namespace

HotExperts::HotExperts(const Stream& main, Uploader& uploader, Link& link,
                       std::span<OffloadedLayer* const> layers, int64_t room)
    : main_(main),
      uploader_(uploader),
      link_(link),
      layers_(layers),
      set_(even_set(layers, room)),
      slots_(allocate_on(main.device(), set_.bytes())),
      entries_(layers.back()->first + layers.back()->experts.size()),
      directories_(allocate_on(main.device(), std::ssize(std::as_bytes(std::span(entries_))))) {
  for (OffloadedLayer* layer : layers) {
    if (layer->expert_bytes == 0) continue;
    layer->device.directory =
        reinterpret_cast<Directory>(directories_.get()) + int64_t{kMlpMatrices} * layer->first;
  }
  for (int slot = 0; slot < std::ssize(set_.slots()); ++slot) send_to(slot);
  list_arrivals();
  uploader_.upload(std::as_bytes(std::span(entries_)), directories_.get());
}

const OffloadedLayer& HotExperts::layer_with(int expert) const {
  return **std::prev(std::ranges::upper_bound(layers_, expert, {}, &OffloadedLayer::first));
}

int64_t HotExperts::send_to(int slot) {
  const auto [offset, holder] = set_.slots()[slot];
  const OffloadedLayer& layer = layer_with(holder);
  layer.send(link_, holder - layer.first, slots_.get() + offset);
  arriving_.push_back(slot);
  return layer.expert_bytes;
}

void HotExperts::list_arrivals() {
  if (!arriving_.empty()) main_.follow(link_.stream());
  for (const int slot : std::exchange(arriving_, {})) {
    const auto [offset, holder] = set_.slots()[slot];
    entries_[holder] = layer_with(holder).entries_at(slots_.get() + offset);
  }
}

void HotExperts::count(const OffloadedLayer& layer, std::span<const int> choices, int rows) {
  set_.count(layer.first, choices, rows);
  for (int expert = 0; expert < std::ssize(choices); ++expert)
    misses_ += choices[expert] > 0 && !has(layer, expert) ? 1 : 0;
}

int64_t HotExperts::start_step(int rows) {
  const int most = std::min(ceil_div(std::exchange(misses_, 0),
                                     layers_[0]->pin ? kMissesPerSwap : kMissesPerUnpinnedSwap),
                            kMostSwapsPerLayer * static_cast<int>(layers_.size()));
  const bool has_arrivals = !arriving_.empty();
  list_arrivals();
  std::vector<HotSet::Swap> swaps;
  if (most > 0 && rows <= kMostRowsBesideSwaps) swaps = set_.rebalance(most);
  if (swaps.empty() && !has_arrivals) return 0;

  for (const HotSet::Swap& swap : swaps) entries_[swap.evicted] = {};
  uploader_.upload(std::as_bytes(std::span(entries_)), directories_.get());
  link_.stream().follow(main_);  // So that the step's own uploads queue behind no expert.
  int64_t bytes = 0;
  for (const HotSet::Swap& swap : swaps) bytes += send_to(swap.slot);
  return bytes;
}

}  // namespace abyssal::cuda
