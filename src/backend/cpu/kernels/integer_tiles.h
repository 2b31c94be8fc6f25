// Keys and values as 16-bit integers, 32 columns at a time, for integer_attention.h. A key has a
// scale for each such block. A value has one scale in all, so that it can go into the weights.
#pragma once

#include "backend/cpu/kernels/attention.h"
#include "backend/cpu/kernels/lanes.h"

namespace abyssal::cpu {

constexpr int kLargestKey = 8191;
constexpr int kLargestValue = 16383;

// Two vectors, each times its inverse scale and rounded, in the two halves of each lane.
template <typename Isa, typename F = typename Isa::F, typename I = typename Isa::I>
ABYSSAL_INLINE I round_pair(F low, F low_inverse, F high, F high_inverse) {
  return (I(Isa::fma(low, low_inverse, splat<F>(kRounder))) & 0xFFFF) |
         I(Isa::fma(high, high_inverse, splat<F>(kRounder))) << 16;
}

template <typename Isa>
void pack_key(const float* __restrict x, int key, KeyBlock& __restrict out) {
  out.scales[key] = largest_magnitude(x, kBlockColumns) / kLargestKey;
  const float inverse = inverse_of(out.scales[key]);
  for (int i = 0; i < kBlockColumns; ++i) {
    out.codes[key][i] =
        static_cast<int16_t>(__builtin_bit_cast(int32_t, x[i] * inverse + kRounder));
  }
}

template <typename Isa>
void pack_tile(const KeyTile& tile, const IntegerTile& out) {
  using F = typename Isa::F;
  for (int key = 0; key < tile.count; ++key) {
    for (int first = 0; first < tile.key_width; first += kBlockColumns)
      pack_key<Isa>(tile.keys + key * tile.stride + first, key, out.keys[first / kBlockColumns]);
    out.value_scales[key] =
        largest_magnitude(tile.values + key * tile.stride, tile.value_width) / kLargestValue;
  }
  for (int key = 0; key < tile.count; key += 2) {
    const int next = lesser(key + 1, tile.count - 1);
    const F low_inverse = splat<F>(inverse_of(out.value_scales[key]));
    const F high_inverse = splat<F>(inverse_of(out.value_scales[next]));
    for (int i = 0; i < tile.value_width; i += Isa::kLanes) {
      write(out.values[i / kBlockColumns].codes[key / 2][i % kBlockColumns],
            round_pair<Isa>(read<F>(tile.values + key * tile.stride + i), low_inverse,
                            read<F>(tile.values + next * tile.stride + i), high_inverse));
    }
  }
}

template <typename Isa, typename Tile>
struct TileReader;

// Reads what pack_tile() wrote, which pays when many queries share it.
template <typename Isa>
struct TileReader<Isa, IntegerTile> {
  ABYSSAL_INLINE explicit TileReader(const IntegerTile& tile) : tile(tile) {}

  ABYSSAL_INLINE int float_width() const { return 0; }
  ABYSSAL_INLINE const float* float_keys(int /*first*/) const { return nullptr; }
  ABYSSAL_INLINE const KeyBlock& keys(int block) const { return tile.keys[block]; }
  ABYSSAL_INLINE const ValueBlock& values(int block) const { return tile.values[block]; }
  ABYSSAL_INLINE float value_scale(int key) const { return tile.value_scales[key]; }
  ABYSSAL_INLINE void fetch_ahead() const {}

  const IntegerTile& tile;
};

// Converts q8 records one block at a time, which then stays in the first-level cache. Their keys
// are exact: the codes are only widened, and a rotary key stays in floats.
template <typename Isa>
struct TileReader<Isa, RecordTile> {
  using F = typename Isa::F;
  using I = typename Isa::I;

  ABYSSAL_INLINE explicit TileReader(const RecordTile& tile)
      : records(tile.records),
        count(tile.count),
        layout(*tile.layout),
        first_value_block((layout.coded - tile.value_width) / kBlockColumns) {
    const int blocks = layout.coded / kBlockColumns;
    const float* rows[kTileKeys];
    for (int key = 0; key < kTileKeys; ++key)
      rows[key] = reinterpret_cast<const float*>(records[key] + layout.scales_offset);
    rows_to_lanes<Isa>(rows, kTileKeys, blocks, 1, scales[0]);
    for (int key = 0; key < kTileKeys; key += Isa::kLanes) {
      I largest{};  // Compared as bits, to keep a NaN.
      for (int b = first_value_block; b < blocks; ++b)
        largest = greater(largest, read<I>(scales[b] + key) & INT32_MAX);
      write(value_scales + key, F(largest) * (127.0F / kLargestValue));
    }
  }

  ABYSSAL_INLINE int float_width() const { return layout.tail; }

  // [count][32], from that column of the rotary keys.
  ABYSSAL_INLINE const float* float_keys(int64_t first) {
    for (int key = 0; key < count; ++key) {
      widen_bf16<Isa>(records[key] + layout.tail_offset + 2 * first, kBlockColumns,
                      buffer.floats[key]);
    }
    return buffer.floats[0];
  }

  ABYSSAL_INLINE const KeyBlock& keys(int64_t block) {
    __builtin_memcpy(buffer.keys.scales, scales[block], sizeof buffer.keys.scales);
    const std::byte* const* record = records;
    for (auto *out = buffer.keys.codes, *end = out + count; out != end; ++out) {
      const std::byte* codes = *record++ + block * kBlockColumns;
      // A whole tile overflows the first-level cache.
      prefetch(codes + kBlockColumns + kCacheLine);
      ABYSSAL_UNROLL
      for (int i = 0; i < kBlockColumns; i += 2 * Isa::kLanes)
        write(*out + i, Isa::widen_i8_pairs(codes + i));
    }
    return buffer.keys;
  }

  ABYSSAL_INLINE const ValueBlock& values(int64_t block) {
    block += first_value_block;
    float factors[kTileKeys];
    for (int key = 0; key < kTileKeys; key += Isa::kLanes)
      write(factors + key, read<F>(scales[block] + key) * inverse_of(read<F>(value_scales + key)));
    const std::byte* const* pair = records;
    for (int64_t key = 0, end = count; key < end; key += 2, pair += 2) {
      const std::byte* low = pair[0] + block * kBlockColumns;
      const std::byte* high = pair[1] + block * kBlockColumns;
      prefetch((block % 2 == 1 ? low : high) + kCacheLine);  // A line lasts for two blocks.
      ABYSSAL_UNROLL
      for (int i = 0; i < kBlockColumns; i += Isa::kLanes) {
        write(buffer.values.codes[key / 2][i],
              round_pair<Isa>(
                  __builtin_convertvector(Isa::widen_i8(low + i), F), splat<F>(factors[key]),
                  __builtin_convertvector(Isa::widen_i8(high + i), F), splat<F>(factors[key + 1])));
      }
    }
    return buffer.values;
  }

  ABYSSAL_INLINE float value_scale(int key) const { return value_scales[key]; }

  // One record of the next tile, which the processor can't guess.
  ABYSSAL_INLINE void fetch_ahead() {
    if (fetched == kTileKeys) return;
    const std::byte* record = records[kTileKeys + fetched++];
    for (int at = 0; at < layout.bytes; at += kCacheLine) prefetch(record + at);
  }

  const std::byte* const* records;
  int count;
  RecordLayout layout;
  int first_value_block;  // The value is the end of the coded part.
  int fetched = 0;
  alignas(kCacheLine) float scales[kMostRecordBlocks][kTileKeys];
  float value_scales[kTileKeys];
  union alignas(kCacheLine) {
    KeyBlock keys;
    ValueBlock values;
    float floats[kTileKeys][kBlockColumns];
  } buffer;
};

}  // namespace abyssal::cpu
