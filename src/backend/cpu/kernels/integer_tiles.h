// Rounds keys and values to 16-bit integers, for integer_attention.h.
#pragma once

#include "backend/cpu/kernels/attention.h"

namespace abyssal::cpu {

// It shares 31 bits with kLargestTotal, so that keys and queries err about equally.
constexpr int kLargestKey = 11585;

// Two vectors, each times its inverse scale and rounded, in the two halves of each lane.
template <typename Isa, typename F = typename Isa::F, typename I = typename Isa::I>
ABYSSAL_INLINE I round_pair(F low, F low_inverse, F high, F high_inverse) {
  return (I(Isa::fma(low, low_inverse, splat<F>(kRounder))) & 0xFFFF) |
         I(Isa::fma(high, high_inverse, splat<F>(kRounder))) << 16;
}

// From the bits of each lane's largest size, so that a NaN reaches it.
template <typename Isa>
ABYSSAL_INLINE KeyScale scale_for(typename Isa::I sizes, float factor = 1.0F / kLargestKey) {
  const float unit = typename Isa::F(largest_lane(sizes))[0] * factor;
  return {unit, inverse_of(unit)};
}

// Writes code(column) for every vector of a key's codes.
template <typename Isa>
ABYSSAL_INLINE void write_key(int width, int key, float unit, TileSlice* out, const auto& code) {
  for (int64_t first = 0; first < width; first += kSliceColumns, ++out) {
    out->scales[key] = unit;
    ABYSSAL_UNROLL
    for (int i = 0; i < kSliceColumns; i += 2 * Isa::kLanes)
      write(out->codes[key] + i, code(first, i));
  }
}

template <typename Isa>
void round_key(const float* x, int width, int key, TileSlice* out) {
  using F = typename Isa::F;
  using I = typename Isa::I;
  I largest{};
  for (int i = 0; i < width; i += Isa::kLanes)
    largest = greater(largest, read<I>(x + i) & INT32_MAX);
  const KeyScale scale = scale_for<Isa>(largest);
  const auto rounded = [&](int64_t i) ABYSSAL_INLINE_LAMBDA {
    return I(Isa::fma(read<F>(x + i), splat<F>(scale.inverse), splat<F>(kRounder))) -
           I(splat<F>(kRounder));
  };
  write_key<Isa>(width, key, scale.unit, out, [&](int64_t first, int i) ABYSSAL_INLINE_LAMBDA {
    return Isa::narrow(rounded(first + i), rounded(first + i + Isa::kLanes));
  });
}

// Columns of a BF16 or q8 record that share a scale. These go to integers without being widened.
template <typename Isa>
class RecordPart {
 public:
  ABYSSAL_INLINE RecordPart(const RecordLayout& layout, int64_t first, int width)
      : q8_(layout.format == CacheFormat::kQ8 && first < layout.coded),
        width_(width),
        codes_(q8_               ? first
               : layout.tail > 0 ? layout.tail_offset
                                 : 2 * first),
        scales_(layout.scales_offset + first / kBlockColumns * 4) {}

  ABYSSAL_INLINE KeyScale scale(const std::byte* record) const {
    if (q8_) {
      I largest{};
      for (int b = 0; b < blocks(); b += Isa::kLanes)
        largest = greater(largest, block_scales(record, b));
      return scale_for<Isa>(largest, 127.0F / kLargestKey);
    }
    Halves largest[2] = {};
    for (const std::byte *at = record + codes_, *end = at + 2L * width_; at != end;) {
      for (Halves& own : largest) {
        own = greater(own, Halves(read<Halves>(at) & INT16_MAX));
        at += sizeof own;
      }
    }
    const I both = I(greater(largest[0], largest[1]));
    return scale_for<Isa>(greater(both << 16, both & ~0xFFFF));
  }

  ABYSSAL_INLINE void round(const std::byte* record, KeyScale scale, int key,
                            TileSlice* out) const {
    const std::byte* codes = record + codes_;
    const F inverse = splat<F>(scale.inverse);
    if (!q8_) {
      return write_key<Isa>(
          width_, key, scale.unit, out, [&](int64_t first, int i) ABYSSAL_INLINE_LAMBDA {
            const I pairs = read<I>(codes + 2 * (first + i));
            return round_pair<Isa>(F(pairs << 16), inverse, F(pairs & ~0xFFFF), inverse);
          });
    }
    // A block's codes are multiplied by its share of the largest scale, as a 16-bit fraction.
    int32_t fractions[kMostIntegerColumns / kBlockColumns];
    for (int b = 0; b < blocks(); b += Isa::kLanes) {
      const F own = F(block_scales(record, b));
      write(fractions + b, round_pair<Isa>(own, 256 * inverse, own, 256 * inverse));
    }
    write_key<Isa>(width_, key, scale.unit, out, [&](uint64_t first, int i) ABYSSAL_INLINE_LAMBDA {
      return Isa::multiply_fractions(
          I(Halves(Isa::widen_i8_pairs(codes + first + i)) * 128),
          splat<I>(fractions[first / kBlockColumns + i / kBlockColumns]));
    });
  }

 private:
  using F = typename Isa::F;
  using I = typename Isa::I;
  using Halves = typename Isa::Halves;

  ABYSSAL_INLINE int blocks() const { return width_ / kBlockColumns; }
  ABYSSAL_INLINE I block_scales(const std::byte* record, int first) const {
    return read<I>(record + scales_ + 4L * first) & (lane_numbers<I>() < blocks() - first) &
           INT32_MAX;
  }

  bool q8_;
  int width_;
  int64_t codes_;  // These two are offsets.
  int64_t scales_;
};

// A scale takes long to arrive, so each is found a record ahead of its use.
template <typename Isa>
[[gnu::noinline]] void round_next_record(RecordQueue& queue) {
  const int key = queue.done++;
  if (queue.slices == nullptr) return;
  const RecordLayout& layout = *queue.layout;
  const std::byte* record = queue.records[key];
  const int widths[] = {queue.first_part, layout.coded + layout.tail - queue.first_part};
  if (layout.format != CacheFormat::kBf16 && layout.format != CacheFormat::kQ8) {
    alignas(kCacheLine) float widened[2 * kMostIntegerColumns + Isa::kLanes];
    widen_record<Isa>(layout, record, widened);
    round_key<Isa>(widened, widths[0], key, queue.slices);
    round_key<Isa>(widened + widths[0], widths[1], key, queue.slices + widths[0] / kSliceColumns);
    return;
  }
  ABYSSAL_UNROLL
  for (int p = 0; p < 2; ++p) {
    const RecordPart<Isa> part(layout, p * widths[0], widths[p]);
    part.round(record, key == 0 ? part.scale(record) : queue.scales[p], key,
               queue.slices + p * widths[0] / kSliceColumns);
    queue.scales[p] = part.scale(queue.records[key + 1]);
  }
}

template <typename Isa>
void round_records(RecordQueue& queue) {
  while (queue.done < queue.count) {
    const std::byte* upcoming = queue.records[queue.done + kRecordsAhead];
    for (int at = 0; at < queue.layout->bytes; at += kCacheLine) prefetch(upcoming + at);
    round_next_record<Isa>(queue);
  }
}

}  // namespace abyssal::cpu
