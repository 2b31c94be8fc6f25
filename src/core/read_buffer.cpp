#include "core/read_buffer.h"

#include "core/numbers.h"

namespace abyssal {

const std::byte* ReadBuffer::read(const File& file, int64_t offset, int64_t bytes) {
  for (const Held& held : held_) {
    if (held.file == &file && offset >= held.offset && offset + bytes <= held.offset + held.bytes)
      return held.data + (offset - held.offset);
  }
  std::byte* room = take(round_up(bytes + kSlack, kDiskBlockBytes) + 2 * kDiskBlockBytes);
  const std::byte* data = room;
  if (way_ == Way::kDirect) {
    data = file.read_directly(offset, bytes, room);
  } else {
    file.read(offset, std::span(room, bytes));
  }
  file.require_unwritten();  // Afterwards, since a write moves the times before the bytes.
  held_.push_back({&file, offset, bytes, data});
  bytes_read_ += bytes;
  return data;
}

void ReadBuffer::clear() {
  held_.clear();
  if (memory_.size() > 1) memory_.erase(memory_.begin(), memory_.end() - 1);
  used_ = bytes_read_ = 0;
}

// A direct read into a huge page is one piece for the disk, and not hundreds.
std::byte* ReadBuffer::take(int64_t bytes) {
  constexpr int64_t kHugePage = 2 << 20;
  if (used_ + bytes > capacity_) {
    const bool is_large = bytes >= kHugePage / 4;
    const int64_t wanted = round_up(used_ + bytes, is_large ? kHugePage : kHugePage / 4);
    memory_.emplace_back(wanted, is_large ? Mapping::Pages::kHuge : Mapping::Pages::kSmall);
    capacity_ = wanted;
    used_ = 0;
  }
  used_ += bytes;
  return memory_.back().data() + used_ - bytes;
}

}  // namespace abyssal
