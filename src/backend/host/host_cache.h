#pragma once

#include "backend/batch.h"
#include "backend/holdings.h"
#include "backend/host/record_layout.h"
#include "core/memory.h"

namespace abyssal {

// Where records lie. Strides are in bytes.
struct RecordGrid {
  std::byte* data = nullptr;
  int page_tokens = kPageTokens;
  int64_t page_stride = 0;
  int64_t group_stride = 0;
  int64_t token_stride = 0;
};

class HostCache final : public KvCache {
 public:
  // Laid out [page][group][token].
  HostCache(const RecordSpec& spec, int pages) : KvCache(spec), layout_(spec) {
    const int64_t group_bytes = int64_t{kPageTokens} * layout_.bytes;
    memory_ = Mapping(group_bytes * spec.groups * pages + kOverread);
    grid_ = {memory_.data(), kPageTokens, group_bytes * spec.groups, group_bytes, layout_.bytes};
  }

  // A view of someone else's records. Both parts of one must be whole vectors wide.
  HostCache(const RecordSpec& spec, const RecordGrid& grid)
      : KvCache(spec), layout_(spec), grid_(grid) {}

  const RecordLayout& layout() const { return layout_; }

  std::byte* record(const Segment& segment, int group, int position) const {
    const int index = grid_.page_tokens == kPageTokens ? position / kPageTokens  // Only a shift.
                                                       : position / grid_.page_tokens;
    return grid_.data + segment.pages[index] * grid_.page_stride + group * grid_.group_stride +
           (position - index * grid_.page_tokens) * grid_.token_stride;
  }

 private:
  static constexpr int kOverread = 64;  // Kernels read whole vectors, past the last record too.

  RecordLayout layout_;
  Mapping memory_;
  RecordGrid grid_;
};

inline const HostCache& host(const KvCache& cache) { return static_cast<const HostCache&>(cache); }

}  // namespace abyssal
