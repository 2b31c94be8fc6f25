// How a GPU's thread reaches one row of a block for the BlockDecoder, in shared or global memory.
#pragma once

#include "backend/cuda/kernels/product.h"
#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {

// Every load brings two neighbouring rows, so a thread that decodes both loads only once.
template <WeightFormat kFormat>
struct PanelRow {
  const std::byte* header;
  const std::byte* body;
  int in_span;  // The block's place among those of its header.
  int pair;     // The row is 2 * pair + half.
  int half;
  const uint32_t* grid;

  __device__ uint32_t bytes() const {
    uint32_t all = 0;
#pragma unroll
    for (int i = 0; i < kTraits.bytes; ++i) all |= byte_of(body + i * kPanelRows) << 8 * i;
    return all;
  }

  __device__ uint32_t word(int w) const {
    if (!kGroupFlags || w < kWords) return word_of(body + (kTraits.bytes + 4 * w) * kPanelRows);
    const std::byte* flags = header + kScaleBytes;
    return (byte_of(flags) >> in_span & 1) | (byte_of(flags + kPanelRows) >> in_span & 1) << 1;
  }

  __device__ uint32_t scale() const {
    if (kTraits.scale == ScaleType::kF32) return word_of(header);
    return kTraits.scale == ScaleType::kF16 ? half_of(header) : byte_of(header);
  }

  __device__ uint32_t minimum() const { return half_of(header + kScaleBytes); }
  __device__ static float widen(uint32_t half) { return ptx::from_half(half); }
  __device__ uint32_t entry(int index) const { return grid[index]; }

  // The table is in the instructions, eight levels to a byte permute. Its selectors are nibbles,
  // which here hold the columns 0, 4, 1, 5 and then 2, 6, 3, 7.
  __device__ static Octet look_up(Octet codes) {
    const uint32_t even = among<0, kTraits.bits>(codes, 0);
    const uint32_t odd = among<0, kTraits.bits>(codes, 16);
    return {__byte_perm(even, odd, 0x6420), __byte_perm(even, odd, 0x7531)};
  }

 private:
  static constexpr FormatTraits kTraits = traits(kFormat);
  static constexpr int kWords = kTraits.words();
  static constexpr int kScaleBytes = kTraits.scale_bytes();
  static constexpr bool kGroupFlags = kTraits.has_group_flags();
  static_assert(!kGroupFlags || kTraits.parts == 2);

  // Of a line of the panel, [row].
  __device__ uint32_t byte_of(const std::byte* line) const {
    return as<uint16_t>(line + 2 * pair) >> 8 * half & 0xFF;
  }
  __device__ uint32_t half_of(const std::byte* line) const {
    return as<uint32_t>(line + 4 * pair) >> 16 * half & 0xFFFF;
  }
  __device__ uint32_t word_of(const std::byte* line) const {
    const uint2 both = as<uint2>(line + 8 * pair);
    return half == 0 ? both.x : both.y;
  }

  template <int kFirst>
  static constexpr uint32_t kFourLevels = [] {
    uint32_t word = 0;
    for (int i = 0; i < 4 && kFirst + i < 1 << traits(kFormat).bits; ++i)
      word |= static_cast<uint32_t>(traits(kFormat).levels[kFirst + i] + 128) << 8 * i;
    return word;
  }();

  // For each code's bits from kFrom on, of which `mask` keeps some.
  template <int kFrom>
  __device__ static uint32_t nibbles(Octet codes, uint32_t mask) {
    const uint32_t kept = mask * kEachByte;
    if (kTraits.bits <= 4) return (codes.first | codes.second << 4) >> kFrom & (kept | kept << 4);
    return (codes.first >> kFrom & kept) | (codes.second >> kFrom & kept) << 4;
  }

  // Four codes' levels among the 2^kBits from kFirst on. Their nibbles start at bit `at`.
  template <int kFirst, int kBits>
  __device__ static uint32_t among(Octet codes, int at) {
    if constexpr (kBits <= 3) {
      return __byte_perm(kFourLevels<kFirst>, kFourLevels<kFirst + 4>, nibbles<0>(codes, 7) >> at);
    } else {
      const uint32_t choice = nibbles<kBits - 3>(codes, 4) | 0x32103210;
      return __byte_perm(among<kFirst, kBits - 1>(codes, at),
                         among<kFirst + (1 << (kBits - 1)), kBits - 1>(codes, at), choice >> at);
    }
  }
};

template <WeightFormat kFormat>
using RowDecoder = BlockDecoder<kFormat, PanelRow<kFormat>>;

}  // namespace abyssal::cuda
