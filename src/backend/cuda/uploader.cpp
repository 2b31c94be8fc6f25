#include "backend/cuda/uploader.h"

#include <algorithm>

#include "core/numbers.h"

namespace abyssal::cuda {
namespace {

constexpr size_t kPinnedBytes = 1 << 20;  // Far more than a step sends, so a step never waits.

}  // namespace

Uploader::Uploader(const Stream& stream) : stream_(stream) {
  for (Buffer& buffer : buffers_) buffer.memory = allocate_pinned(stream.device(), kPinnedBytes);
}

void Uploader::upload(std::span<const std::byte> host, void* device) {
  for (size_t done = 0; done < host.size();) {
    if (filled_ == kPinnedBytes) {
      buffers_[0].wait_until_read = stream_.mark();
      buffers_[1].wait_until_read();
      std::swap(buffers_[0], buffers_[1]);
      filled_ = 0;
    }
    const std::span piece =
        host.subspan(done, std::min(host.size() - done, kPinnedBytes - filled_));
    std::byte* staged = buffers_[0].memory.get() + filled_;
    std::ranges::copy(piece, staged);
    stream_.copy(static_cast<std::byte*>(device) + done, staged, std::ssize(piece));
    done += piece.size();
    filled_ += round_up(piece.size(), Scratch::kAlignment);
  }
}

}  // namespace abyssal::cuda
