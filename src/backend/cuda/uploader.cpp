#include "backend/cuda/uploader.h"

#include <algorithm>

#include "core/numbers.h"

namespace abyssal::cuda {

Uploader::Uploader(const Stream& stream, size_t buffer_bytes)
    : stream_(stream), buffer_bytes_(buffer_bytes) {
  for (Buffer& buffer : buffers_)
    buffer.memory = allocate_pinned(stream.device(), static_cast<int64_t>(buffer_bytes));
}

void Uploader::upload(std::span<const std::byte> host, void* device) {
  for (size_t done = 0; done < host.size();) {
    if (filled_ == buffer_bytes_) {
      buffers_[0].read = stream_.mark();
      buffers_[1].read.wait();
      std::swap(buffers_[0], buffers_[1]);
      filled_ = 0;
    }
    const std::span piece =
        host.subspan(done, std::min(host.size() - done, buffer_bytes_ - filled_));
    std::byte* staged = buffers_[0].memory.get() + filled_;
    std::ranges::copy(piece, staged);
    stream_.copy(static_cast<std::byte*>(device) + done, staged, std::ssize(piece));
    done += piece.size();
    filled_ += round_up(piece.size(), Scratch::kAlignment);
  }
}

}  // namespace abyssal::cuda
