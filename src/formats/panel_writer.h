// Writes an integer format's panel from front to back, four rows at a time. It is to CodedBlock and
// BlockLayout what a kernel is to the scalar decoder.
#pragma once

#include "formats/row_lanes.h"
#include "formats/traits.h"

namespace abyssal {

// The codes of 32 columns, a quad in each word, while they are put together.
struct RowQuads {
  ABYSSAL_INLINE RowQuads operator|(RowQuads other) const {
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) other.words[quad] |= words[quad];
    return other;
  }
  ABYSSAL_INLINE RowQuads operator<<(int shift) const {
    RowQuads moved = *this;
#pragma GCC unroll 8
    for (RowWords& word : moved.words) word <<= shift;
    return moved;
  }

  RowWords words[kQuads];
};

// The bits of one block. Both setters are for bits that are still zero.
template <WeightFormat kFormat>
struct RowBlock {
  static constexpr FormatTraits kTraits = traits(kFormat);

  ABYSSAL_INLINE void set(const Field& field, int index, RowWords value) {
    const int at = field.at + index * field.stride;
    const int in_words = at - 8 * kTraits.bytes;
    value &= static_cast<uint32_t>((uint64_t{1} << field.bits) - 1);
    if (in_words < 0) {
      bytes |= value << at;
    } else {
      words[in_words / 32] |= value << in_words % 32;
    }
  }

  ABYSSAL_INLINE void set_codes(const RowQuads& quads) {
#pragma GCC unroll 8
    for (int quad = 0; quad < kQuads; ++quad) {
      const auto [low, high] = pieces_of(kTraits.bits, quad);
      words[low.word] |= (quads.words[quad] & low.mask()) << low.at;
      if (high.bits > 0)
        words[high.word] |= (quads.words[quad] >> low.bits & high.mask()) << high.at;
    }
  }

  RowWords bytes = {};
  RowWords words[kTraits.words() + 1] = {};  // The last has any flags that go with the scales.
};

template <WeightFormat kFormat>
class PanelWriter {
 public:
  using Block = RowBlock<kFormat>;

  // For the rows from `lane` on. `next` is where a header or a block of the panel starts.
  PanelWriter(std::byte* next, int64_t lane) : next_(next), lane_(lane) {}

  // Whether all the scales so far can give only finite weights.
  bool is_finite() const { return !any_of(faults_); }

  // Both as stored.
  ABYSSAL_INLINE void header(RowWords scale, RowWords minimum = RowWords{}) {
    constexpr uint32_t kExponent = 0x7C00;
    if constexpr (kTraits.scale == ScaleType::kF16) {
      faults_ |= (scale & kExponent) == kExponent;
      put<uint16_t>(scale);
    } else if constexpr (kTraits.scale == ScaleType::kF32) {
      faults_ |= (scale & INT32_MAX) >= bits_of(0x1p114F);  // Room for a factor and a level.
      put<uint32_t>(scale);
    } else {
      faults_ |= scale >= 253;
      put<uint8_t>(scale);
    }
    if constexpr (kTraits.minima.bits > 0) {
      faults_ |= (minimum & kExponent) == kExponent;
      put<uint16_t>(minimum);
    }
  }

  ABYSSAL_INLINE void block(const Block& block) {
#pragma GCC unroll 3
    for (int byte = 0; byte < kTraits.bytes; ++byte) put<uint8_t>(block.bytes >> 8 * byte);
#pragma GCC unroll 8
    for (int word = 0; word < kWords; ++word) put<uint32_t>(block.words[word]);
  }

  // The eight blocks of 256 columns, each of which fill(its number, block) is to set.
  template <typename Fill>
  ABYSSAL_INLINE void eight(const Fill& fill) {
    constexpr int kFlagBytes = kTraits.has_group_flags() ? kTraits.parts : 0;
    PanelWriter flags_writer = *this;
    next_ += int64_t{kFlagBytes} * kPanelRows;
    RowWords flags[2] = {};
#pragma GCC unroll 8
    for (int b = 0; b < 8; ++b) {
      Block next;
      fill(b, next);
      block(next);
      for (int part = 0; part < kFlagBytes; ++part)
        flags[part] |= (next.words[kWords] >> part & 1) << b;
    }
    for (int part = 0; part < kFlagBytes; ++part) flags_writer.template put<uint8_t>(flags[part]);
  }

 private:
  static constexpr FormatTraits kTraits = traits(kFormat);
  static constexpr int kWords = kTraits.words();

  // One line of the panel, [row].
  template <typename T>
  ABYSSAL_INLINE void put(RowWords words) {
    if constexpr (sizeof(T) == 4) {
      std::memcpy(next_ + lane_ * 4, &words, sizeof words);
    } else {
      // The low halves of both 64-bit lanes come to hold two rows each.
      using Pairs __attribute__((vector_size(16))) = uint64_t;
      auto pairs = std::bit_cast<Pairs>(words & T(~0U));
      pairs |= pairs >> (32 - 8 * sizeof(T));
      using Pair = std::conditional_t<sizeof(T) == 2, uint32_t, uint16_t>;
      store(next_ + lane_ * sizeof(T), 0, static_cast<Pair>(pairs[0]));
      store(next_ + lane_ * sizeof(T), 1, static_cast<Pair>(pairs[1]));
    }
    next_ += kPanelRows * sizeof(T);
  }

  std::byte* next_;
  int64_t lane_;
  RowWords faults_ = {};
};

}  // namespace abyssal
