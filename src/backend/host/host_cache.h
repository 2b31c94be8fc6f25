#pragma once

#include "backend/batch.h"
#include "backend/holdings.h"
#include "backend/host/record_layout.h"
#include "core/memory.h"

namespace abyssal {

// Where records lie. Strides are in bytes.
struct RecordGrid {
  std::byte* data = nullptr;
  int page_tokens = kPageTokens;  // That have a record.
  int64_t page_stride = 0;
  int64_t group_stride = 0;
  int64_t token_stride = 0;
};

class HostCache final : public KvCache {
 public:
  // Laid out [page][group][record].
  HostCache(const RecordSpec& spec, int pages)
      : KvCache(spec), layout_(spec), slots_(spec.page_records()) {
    const int64_t group_bytes = int64_t{slots_} * layout_.bytes;
    memory_ = Mapping(group_bytes * spec.groups * pages + kOverread);
    grid_ = {memory_.data(), spec.records_in(spec.page_tokens), group_bytes * spec.groups,
             group_bytes, layout_.bytes};
  }

  // A view of someone else's records. Both parts of one must be whole vectors wide.
  HostCache(const RecordSpec& spec, const RecordGrid& grid)
      : KvCache(spec), layout_(spec), slots_(grid.page_tokens), grid_(grid) {}

  const RecordLayout& layout() const { return layout_; }
  std::span<std::byte> page(int number) override {
    return {grid_.data + number * grid_.page_stride, static_cast<size_t>(grid_.page_stride)};
  }

  // A position counts records, not tokens.
  std::byte* record(const Segment& segment, int group, int position) const {
    const int index = grid_.page_tokens == kPageTokens ? position / kPageTokens  // Only a shift.
                                                       : position / grid_.page_tokens;
    const PageId page = (spec().window > 0 ? segment.sliding_pages : segment.pages)[index];
    const int slot = position - index * grid_.page_tokens;
    return grid_.data + page * grid_.page_stride + group * grid_.group_stride +
           (slot < slots_ ? slot : slot % slots_) * grid_.token_stride;
  }

 private:
  static constexpr int kOverread = 64;  // Kernels read whole vectors, past the last record too.

  RecordLayout layout_;
  int slots_;  // In a page. If it has fewer than records, they are a ring.
  Mapping memory_;
  RecordGrid grid_;
};

inline const HostCache& host(const KvCache& cache) { return static_cast<const HostCache&>(cache); }

}  // namespace abyssal
