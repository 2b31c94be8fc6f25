// The one decoder of the integer formats, on the host and on a GPU. It follows traits.h, and takes
// eight columns of a row at a time, which is a lane's share of a tensor core's operand.
#pragma once

#include <bit>

#include "formats/panel_decoder.h"

namespace abyssal {

// A bit for each WeightFormat.
using FormatSet = uint64_t;

constexpr FormatSet set_of(WeightFormat format) { return FormatSet{1} << static_cast<int>(format); }
constexpr WeightFormat first_of(FormatSet set) { return WeightFormat(std::countr_zero(set)); }

template <typename Test>
constexpr FormatSet formats_where(const Test& test) {
  FormatSet set = 0;
  for (const FormatTraits& each : kFormats) set |= test(each) ? set_of(each.format) : 0;
  return set;
}

constexpr FormatSet kIntegerFormats =
    formats_where([](const FormatTraits& each) { return each.is_integer(); });

// Returns Body<format>::run(arguments...). The format must be in the set.
template <FormatSet kSet, template <WeightFormat> typename Body, typename... Arguments>
ABYSSAL_HOST_DEVICE auto with_format(WeightFormat format, const Arguments&... arguments) {
  constexpr WeightFormat kFirst = first_of(kSet);
  if constexpr (kSet != set_of(kFirst)) {
    if (format != kFirst) return with_format<kSet - set_of(kFirst), Body>(format, arguments...);
  }
  return Body<kFirst>::run(arguments...);
}

// Where the blocks of a panel lie, in bytes from its start.
struct BlockPlaces {
  static constexpr BlockPlaces of(const MatrixLayout& layout) {
    return {std::countr_zero(static_cast<unsigned>(layout.span_columns() / kBlockColumns)),
            traits(layout.format).header_bytes(), traits(layout.format).block_bytes()};
  }

  constexpr int in_span(int index) const { return index & ((1 << span_bits) - 1); }
  constexpr int header(int index) const { return body(index - in_span(index)) - header_bytes; }
  constexpr int body(int index) const {
    return index * block_bytes + ((index >> span_bits) + 1) * header_bytes;
  }

  int span_bits = 0;  // A header serves 2^this blocks.
  int header_bytes = 0;
  int block_bytes = 0;
};

// Eight codes or levels, a byte each.
struct Octet {
  uint32_t first;
  uint32_t second;
};

constexpr int kOctets = kBlockColumns / 8;
constexpr uint32_t kEachByte = 0x01010101;

// In one part of a block, a weight is scale * level + base.
struct PartScale {
  float scale;
  float base;
};

// `Row` reaches one row's share of one block, each machine in its own way:
//
//   bytes()        those before its words, the first lowest
//   word(w)        its words, and after them one with any flags that lie with the scales
//   scale()        as stored, and minimum() too
//   widen(f16)     the float that those bits mean
//   entry(index)   of the format's grid
//   look_up(codes) their levels in the format's table, each plus 128
template <WeightFormat kFormat, typename Row>
class BlockDecoder {
 public:
  ABYSSAL_HOST_DEVICE explicit BlockDecoder(const Row& row) : row_(row) {}

  // Of the columns from 8 * `octet` on, as signed bytes. While they are 128 too high, all four of a
  // word can be added to at once.
  ABYSSAL_HOST_DEVICE Octet levels(int octet) const {
    Octet raised = codes(octet);
    uint32_t added = 128 - kTraits.offset;
    if constexpr (kTraits.coding != Coding::kLinear) {
      raised = row_.look_up(raised);
      added = kTraits.shift * get<kTraits.flags>(octet * kTraits.parts / kOctets);
    }
    return {(raised.first + added * kEachByte) ^ 128 * kEachByte,
            (raised.second + added * kEachByte) ^ 128 * kEachByte};
  }

  ABYSSAL_HOST_DEVICE PartScale scale(int part) const {
    PartScale out{shared_scale() * kTraits.unit, 0};
    if constexpr (kTraits.factors.bits > 0) {
      const int factor = get<kTraits.factors>(part);
      out.scale *= static_cast<float>(kTraits.odd_factors ? 2 * factor + 1 : factor);
    }
    if constexpr (kTraits.minima.bits > 0)
      out.base = -(Row::widen(row_.minimum()) * static_cast<float>(get<kTraits.minima>(part)));
    return out;
  }

 private:
  static constexpr FormatTraits kTraits = traits(kFormat);

  template <Field kField>
  ABYSSAL_HOST_DEVICE int get(int index) const {
    if constexpr (kField.bits == 0) {
      return 0;
    } else {
      const unsigned at = kField.at + index * kField.stride;
      const unsigned in_words = at - 8 * kTraits.bytes;
      const uint32_t low = static_cast<int>(in_words) < 0
                               ? row_.bytes() >> at
                               : row_.word(static_cast<int>(in_words / 32)) >> in_words % 32;
      constexpr int kSpare = 32 - kField.bits;
      return kField.is_signed ? static_cast<int>(low << kSpare) >> kSpare
                              : static_cast<int>(low << kSpare >> kSpare);
    }
  }

  ABYSSAL_HOST_DEVICE float shared_scale() const {
    const uint32_t stored = row_.scale();
    if (kTraits.scale == ScaleType::kF16) return Row::widen(stored);
    if (kTraits.scale == ScaleType::kF32) return float_of(stored);
    return stored == 0 ? 0x1p-127F : float_of(stored << 23);
  }

  ABYSSAL_HOST_DEVICE uint32_t plain_quad(int quad) const {
    const QuadPieces pieces = pieces_of(kTraits.bits, quad);
    const uint32_t low = row_.word(pieces.low.word) >> pieces.low.at & pieces.low.mask();
    if (8 % kTraits.bits == 0) return low;
    return low | (row_.word(pieces.high.word) >> pieces.high.at & pieces.high.mask())
                     << pieces.low.bits;
  }

  ABYSSAL_HOST_DEVICE Octet codes(int octet) const {
    if constexpr (kTraits.coding == Coding::kGrid) {
      return grid_codes(octet);
    } else {
      return {plain_quad(2 * octet), plain_quad(2 * octet + 1)};
    }
  }

  ABYSSAL_HOST_DEVICE uint32_t entry(int index) const {
    return row_.entry(get<kTraits.indices>(index) | get<kTraits.tops>(index) << 8);
  }

  ABYSSAL_HOST_DEVICE Octet grid_codes(int octet) const {
    constexpr uint32_t kEachNibble = 0x11111111;
    uint32_t signs = kTraits.signs.bits == 1 ? get<kTraits.signs>(octet) * kEachNibble
                                             : get<kTraits.signs>(0) >> octet & kEachNibble;
    // The product's top nibble is their count.
    if constexpr (kTraits.signs.bits == 28) signs |= signs * kEachNibble & 1U << 28;
    const uint32_t codes =
        kTraits.entries == kOctets ? entry(octet) : entry(2 * octet) | entry(2 * octet + 1) << 4;
    const uint32_t word = codes | signs << 3;
    return {word & 15 * kEachByte, word >> 4 & 15 * kEachByte};
  }

  Row row_;
};

}  // namespace abyssal
