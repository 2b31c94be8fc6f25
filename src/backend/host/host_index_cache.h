#pragma once

#include "backend/backend.h"
#include "core/memory.h"

namespace abyssal {

// The indexer's keys, 64 at a time as a packed matrix with a row for each token. Scoring is then an
// ordinary product with the keys in the vector lanes.
class IndexKeys : public KvCache {
 public:
  IndexKeys(const RecordSpec& spec, const MatrixLayout& layout) : KvCache(spec), layout_(layout) {}

  const MatrixLayout& layout() const { return layout_; }

  // The keys from position `first` on, which is a multiple of 64. Rows from `count` on hold
  // anything. The result may lie in `scratch`, which has room for it.
  virtual PackedMatrix tile(std::span<const PageId> pages, int first, int count,
                            std::byte* scratch) const = 0;

 private:
  MatrixLayout layout_;
};

// The first `count` keys of a sequence.
struct KeyRun {
  const IndexKeys& keys;
  std::span<const PageId> pages;
  int count;

  int tiles() const { return ceil_div(count, kPageTokens); }
  PackedMatrix tile(int index, std::byte* scratch) const {
    const int first = index * kPageTokens;
    return keys.tile(pages, first, std::min(kPageTokens, count - first), scratch);
  }
};

// The engine's own, whose pages are one or more such tiles. In FP8, a key of 128 takes DeepSeek's
// 132 bytes.
class HostIndexCache final : public IndexKeys {
 public:
  static MatrixLayout tile_layout(const RecordSpec& spec);

  HostIndexCache(const RecordSpec& spec, int pages)
      : IndexKeys(spec, tile_layout(spec)),
        tiles_per_page_(spec.page_records() / kPageTokens),
        memory_(layout().bytes() * tiles_per_page_ * pages) {}

  PackedMatrix tile(std::span<const PageId> pages, int first, int /*count*/,
                    std::byte* /*scratch*/) const override {
    return {layout(), tile_with(pages, first)};
  }

  std::span<std::byte> page(int number) override {
    const int64_t bytes = layout().bytes() * tiles_per_page_;
    return {memory_.data() + number * bytes, static_cast<size_t>(bytes)};
  }

  // `scratch` has room for a key padded to 32.
  void write(const Segment& segment, int position, const float* key, float* scratch) const;

 private:
  std::byte* tile_with(std::span<const PageId> pages, int position) const {
    const int tile = position / kPageTokens;
    const int64_t first = int64_t{pages[tile / tiles_per_page_]} * tiles_per_page_;
    return memory_.data() + (first + tile % tiles_per_page_) * layout().bytes();
  }

  int tiles_per_page_;
  Mapping memory_;
};

inline const HostIndexCache& host_index(const KvCache& cache) {
  return static_cast<const HostIndexCache&>(cache);
}

}  // namespace abyssal
