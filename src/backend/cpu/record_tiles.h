#pragma once

#include <algorithm>
#include <utility>

#include "backend/cpu/workers.h"
#include "backend/host/host_cache.h"

namespace abyssal::cpu {

// The columns of a record that share a scale in integers. So do the rest.
inline int first_part(const RecordSpec& spec) {
  return spec.kind == RecordSpec::Kind::kShared ? spec.width() : spec.first_width;
}

// Walks the keys [begin, end) a tile at a time, wherever `Find` says that their records lie.
template <typename Find>
class RecordTiles {
 public:
  static constexpr int kKnown = 2 * kTileKeys + kRecordsAhead;

  // Unless `slices` is null, it has room for two tiles, and they are rounded into it in turns.
  RecordTiles(const Workers& workers, const HostCache& cache, int begin, int end, Find find,
              TileSlice* slices)
      : workers_(workers), find_(find), first_(begin - kTileKeys), end_(end) {
    next_ = {&cache.layout(), first_part(cache.spec()), records_ + kTileKeys, 0, slices};
    if (slices != nullptr) slices_ = slices + cache.spec().width() / kSliceColumns;
    look_up(kTileKeys);
    for (int i = 0; i < kRecordsAhead; ++i) fetch(next_.records[i]);
    if (slices != nullptr) workers.integers().round_records(next_);
  }
  RecordTiles(const RecordTiles&) = delete;

  // Moves on to the next tile, if there is one.
  bool advance() {
    count_ = next_.count;
    if (count_ == 0) return false;
    first_ += kTileKeys;
    std::copy(records_ + kTileKeys, records_ + kKnown, records_);
    look_up(kTileKeys + kRecordsAhead);
    std::swap(slices_, next_.slices);
    return true;
  }

  int first() const { return first_; }
  int count() const { return count_; }
  const TileSlice* slices() const { return slices_; }
  RecordQueue* next() { return &next_; }  // It must be emptied before advance().

  void widen(int key, float* out) const {
    // The processor can't guess the next page, still less the next selected record.
    fetch(records_[key + kRecordsAhead]);
    workers_.floats().widen_record(*next_.layout, records_[key], out);
  }

 private:
  void look_up(int from) {
    for (int i = from; i < kKnown; ++i) records_[i] = find_(std::min(first_ + i, end_ - 1));
    next_.count = std::clamp(end_ - first_ - kTileKeys, 0, kTileKeys);
    next_.done = 0;
  }

  void fetch(const std::byte* record) const {
    for (int at = 0; at < next_.layout->bytes; at += 64) __builtin_prefetch(record + at);
  }

  const Workers& workers_;
  Find find_;
  int first_;
  int end_;
  int count_ = 0;
  TileSlice* slices_ = nullptr;
  RecordQueue next_;
  const std::byte* records_[kKnown] = {};  // This tile's, and then the next's.
};

}  // namespace abyssal::cpu
