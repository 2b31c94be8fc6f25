#pragma once

#include <array>
#include <span>

#include "backend/cuda/runtime.h"

namespace abyssal::cuda {

// Copies from ordinary memory, which is free again on return, without waiting for the stream. The
// bytes pass through two pinned buffers, one of which fills while the device reads the other.
class Uploader {
 public:
  // By default far more than a step sends, so that a step never waits.
  explicit Uploader(const Stream& stream, size_t buffer_bytes = 1 << 20);

  void upload(std::span<const std::byte> host, void* device);

 private:
  struct Buffer {
    Memory memory;
    Mark read;
  };

  const Stream& stream_;
  size_t buffer_bytes_;
  std::array<Buffer, 2> buffers_;  // The first is filling.
  size_t filled_ = 0;
};

}  // namespace abyssal::cuda
