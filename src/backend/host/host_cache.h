#pragma once

#include "backend/backend.h"
#include "backend/host/record_layout.h"
#include "core/memory.h"

namespace abyssal {

// Records laid out [page][group][token].
class HostCache final : public Cache {
 public:
  HostCache(const CacheSpec& spec, int pages)
      : spec_(spec),
        layout_(spec),
        memory_(int64_t{pages} * spec.groups * kPageTokens * layout_.bytes + kOverread) {}

  const CacheSpec& spec() const { return spec_; }
  const RecordLayout& layout() const { return layout_; }

  std::byte* record(const Segment& segment, int group, int position) const {
    const int64_t page = segment.pages[position / kPageTokens];
    const int64_t index = (page * spec_.groups + group) * kPageTokens + position % kPageTokens;
    return memory_.data() + index * layout_.bytes;
  }

 private:
  static constexpr int kOverread = 64;  // Kernels read whole vectors, past the last record too.

  CacheSpec spec_;
  RecordLayout layout_;
  Mapping memory_;
};

inline const HostCache& host(const Cache& cache) { return static_cast<const HostCache&>(cache); }

}  // namespace abyssal
