#pragma once

#include "backend/backend.h"
#include "core/memory.h"

namespace abyssal {

// The indexer's keys. Each page is a packed matrix with a row for each token, so scoring is an
// ordinary product with the keys in the vector lanes. In FP8, a key of 128 takes DeepSeek's 132
// bytes.
class HostIndexCache final : public Cache {
 public:
  static MatrixLayout page_layout(const CacheSpec& spec);

  HostIndexCache(const CacheSpec& spec, int pages)
      : layout_(page_layout(spec)), memory_(pages * layout_.bytes()) {}

  const MatrixLayout& layout() const { return layout_; }

  // The keys at positions from index * kPageTokens on. Rows not yet written hold anything.
  PackedMatrix page(const Segment& segment, int index) const {
    return {layout_, bytes_of(segment, index)};
  }

  // `scratch` has room for a key padded to 32.
  void write(const Segment& segment, int position, const float* key, float* scratch) const;

 private:
  std::byte* bytes_of(const Segment& segment, int index) const {
    return memory_.data() + segment.pages[index] * layout_.bytes();
  }

  MatrixLayout layout_;
  Mapping memory_;
};

inline const HostIndexCache& host_index(const Cache& cache) {
  return static_cast<const HostIndexCache&>(cache);
}

}  // namespace abyssal
