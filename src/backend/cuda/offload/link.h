#pragma once

#include <map>

#include "backend/cuda/uploader.h"
#include "backend/offload_plan.h"

namespace abyssal::cuda {

// Brings weights from RAM to the device, on a stream of its own. The device reads pinned pages
// where they lie. All others pass through a ring, at the speed of the calling thread.
class Link {
 public:
  explicit Link(const Card& device) : stream_(device) {}

  const Stream& stream() const { return stream_; }

  // Pins the whole pages among these bytes, which must outlive the result. Null if it can't.
  Memory pin(std::span<const std::byte> bytes);
  void send(std::span<const std::byte> host, std::byte* device);

 private:
  Stream stream_;
  Uploader ring_{stream_, kOffloadRingBytes / 2};
  std::map<const std::byte*, const std::byte*> pinned_;  // Where each range starts, by its end.
};

}  // namespace abyssal::cuda
