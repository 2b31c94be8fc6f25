// The one step in which the integer formats differ: from the bits of a block to a code in each byte
// of a vector, and to floats such that
//
//   weight = scale * factor(part) * (code - kCentre) + base(part)
//
// It is all derived from the format's traits, at compile time.
#pragma once

#include "backend/cpu/kernels/grid_entries.h"
#include "backend/cpu/kernels/product.h"

namespace abyssal::cpu {

// What a format's codes are raised by, which makes them unsigned. Sums of 16 bits have room for
// five-bit codes only if they are centred, and so q5_k's are, although its levels start at 0.
consteval int centre_of(const FormatTraits& format, bool narrow_sums) {
  if (format.coding == Coding::kLinear) return format.bits == 5 ? 16 : format.offset;
  int centre = narrow_sums ? 16 : 128;
  while (centre < format.largest_level()) centre *= 2;
  return centre;
}

// Levels as bytes for Isa::lookup: slices of 16, each repeated to fill the widest vector.
struct alignas(kCacheLine) LevelTable {
  uint8_t slices[4][kCacheLine];
};

consteval LevelTable level_table(const FormatTraits& format, int centre, int shift, int mask) {
  LevelTable table{};
  for (int code = 0; code < 1 << format.bits; ++code) {
    for (int at = code % 16; at < kCacheLine; at += 16)
      table.slices[code / 16][at] = (format.levels[code] + centre) >> shift & mask;
  }
  return table;
}

// Levels for Isa::permute, which reads six bits. Slice n is for a code that starts at bit n * bits.
consteval LevelTable permute_table(const FormatTraits& format, int centre, int code_mask) {
  LevelTable table{};
  for (int slice = 0; (slice + 1) * format.bits <= 6; ++slice) {
    for (int index = 0; index < kCacheLine; ++index)
      table.slices[slice][index] = format.levels[index >> slice * format.bits & code_mask] + centre;
  }
  return table;
}

// With two planes, a code comes as its high and its low nibble, and the latter may exceed 15.
template <typename Isa, WeightFormat kFormat, int kCentre, int kPlanes = 1>
struct IntegerBlocks {
  using F = typename Isa::F;
  using I = typename Isa::I;
  using U = typename Isa::U;
  using Entries = GridEntries<Isa, kFormat>;

  static constexpr FormatTraits kTraits = traits(kFormat);
  static constexpr bool kGrid = kTraits.coding == Coding::kGrid;
  static constexpr int kParts = kTraits.parts;
  static constexpr int kScaleBytes = kTraits.scale_bytes();
  static constexpr int kHeaderBytes = kTraits.header_bytes();
  static constexpr int kBodyBytes = kTraits.block_bytes();
  static constexpr int kFetchedBytes =
      kBodyBytes + (kTraits.span == ScaleSpan::kRow ? 0 : kHeaderBytes);

  struct Place {
    int64_t header;  // These two are offsets in a panel.
    int64_t body;
    int position;  // In its group.
  };

  ABYSSAL_INLINE static Place place(const Product& product, int64_t block) {
    if constexpr (kTraits.span == ScaleSpan::kRow) return {0, kHeaderBytes + block * kBodyBytes, 0};
    const int shift =
        kTraits.span == ScaleSpan::kGroup ? __builtin_ctz(product.scale_group / kBlockColumns) : 0;
    const int64_t first = block >> shift << shift;
    const int64_t before = (block >> shift) * kHeaderBytes;
    return {before + first * kBodyBytes, before + kHeaderBytes + block * kBodyBytes,
            static_cast<int>(block - first)};
  }

  static int64_t offset(const Product& product, int column) {
    return place(product, column / kBlockColumns).body - kHeaderBytes;
  }

  // One block of a tile's rows. `v` numbers their vectors.
  template <typename Tile>
  class Block {
   public:
    ABYSSAL_INLINE Block(const Tile& tile, Place place) : tile_(tile), place_(place) {
      if constexpr (kGrid) look_up_entries();
    }

    ABYSSAL_INLINE Place place() const { return place_; }

    ABYSSAL_INLINE I codes(int quad, int v, int plane = 0) const {
      if constexpr (kPlanes == 1) return shifted(unshifted_codes(quad, v), quad, v);
      I codes = stored_codes(quad, v);
      if constexpr (kTraits.coding != Coding::kLinear) {
        // A shift leaves the low nibbles too large to sum over a whole block.
        if constexpr (kTraits.bits <= 4 && (kTraits.shift == 0 || kParts == 2))
          return plane == 0 ? look_up<4, 15>(codes) : shifted(look_up<0, 15>(codes), quad, v);
        codes = shifted(look_up<0, 255>(codes), quad, v);
      }
      return Isa::nibbles(codes, plane == 0);
    }

    // Whole, and without what a flag adds.
    ABYSSAL_INLINE I unshifted_codes(int quad, int v) const {
      if constexpr (kTraits.coding == Coding::kLinear) {
        return stored_codes(quad, v);
      } else if constexpr (PermutesBytes<Isa>) {
        return I(permuted_codes(quad, v));
      } else {
        return look_up<0, 255>(stored_codes(quad, v));
      }
    }

    template <int kPart>
    ABYSSAL_INLINE U flag(int v) const {
      if constexpr (constexpr bool kApart = kTraits.has_group_flags(); kApart) {
        return U(Isa::widen_u8(header(v, kScaleBytes + kPart * kPanelRows, 1))) >> place_.position &
               1;
      } else {
        return U(field<kTraits.flags, kPart>(v));
      }
    }

    // With one part, this includes the factor.
    ABYSSAL_INLINE F scale(int v) const {
      if constexpr (kParts == 1 && kTraits.factors.bits > 0) return part_scale<0>(v);
      return stored_scale(v) * kTraits.unit;
    }

    template <int kPart>
    ABYSSAL_INLINE F part_scale(int v) const {
      const F stored = __builtin_convertvector(field<kTraits.factors, kPart>(v), F);
      const F unit = splat<F>(kTraits.unit);
      return stored_scale(v) *
             (kTraits.odd_factors ? Isa::fma(stored, unit + unit, unit) : stored * unit);
    }

    template <int kPart>
    ABYSSAL_INLINE I factor(int v) const {
      const I stored = field<kTraits.factors, kPart>(v);
      return kTraits.odd_factors ? stored + stored + 1 : stored;
    }

    template <int kPart>
    ABYSSAL_INLINE F base(int v) const {
      const F base = -Isa::widen_f16(header(v, kScaleBytes, 2)) *
                     __builtin_convertvector(field<kTraits.minima, kPart>(v), F);
      if constexpr (kCentre == 0) return base;
      return Isa::fma(scale(v), splat<F>(float{kCentre}), base);
    }

   private:
    ABYSSAL_INLINE const std::byte* header(int v, int offset, int row_bytes) const {
      return tile_.weights(v, place_.header + offset, row_bytes);
    }

    // The byte or the word that starts at that bit of a block.
    ABYSSAL_INLINE const std::byte* plane(int v, int bit) const {
      return tile_.weights(v, place_.body + bit / 8 * kPanelRows, bit < 8 * kTraits.bytes ? 1 : 4);
    }

    ABYSSAL_INLINE U word(int v, int index) const {
      return read<U>(plane(v, 8 * kTraits.bytes + 32 * index));
    }

    // The first bit of the byte or word that holds `bit`.
    static consteval int plane_start(int bit) {
      return bit < 8 * kTraits.bytes ? bit / 8 * 8 : bit - (bit - 8 * kTraits.bytes) % 32;
    }

    template <int kAt, int kBits>
    ABYSSAL_INLINE U bits(int v) const {
      constexpr int kStart = plane_start(kAt);
      constexpr int kHere = kStart + (kAt < 8 * kTraits.bytes ? 8 : 32) - kAt;
      const std::byte* memory = plane(v, kStart);
      const U own =
          (kAt < 8 * kTraits.bytes ? U(Isa::widen_u8(memory)) : read<U>(memory)) >> (kAt - kStart);
      if constexpr (kBits > kHere) return own | bits<kAt + kHere, kBits - kHere>(v) << kHere;
      if constexpr (kBits < kHere) return own & ((1U << kBits) - 1);
      return own;
    }

    template <Field kField, int kIndex>
    ABYSSAL_INLINE I field(int v) const {
      constexpr int kAt = kField.at + kIndex * kField.stride;
      if constexpr (!kField.is_signed) return I(bits<kAt, kField.bits>(v));
      const I byte = Isa::widen_i8(plane(v, kAt / 8 * 8));
      if constexpr ((kAt + kField.bits) % 8 == 0) return byte >> kAt % 8;
      return I(U(byte) << (32 - kAt % 8 - kField.bits)) >> (32 - kField.bits);
    }

    ABYSSAL_INLINE F stored_scale(int v) const {
      if constexpr (kTraits.scale == ScaleType::kF32) return read<F>(header(v, 0, 4));
      // The least E8M0 becomes zero, where its weights are below 2^-124.
      return kTraits.scale == ScaleType::kF16 ? Isa::widen_f16(header(v, 0, 2))
                                              : F(Isa::widen_u8(header(v, 0, 1)) << 23);
    }

    struct Pieces {
      QuadPieces of[kQuads];
    };
    static constexpr Pieces kPieces = []() consteval {
      Pieces pieces{};
      for (int quad = 0; quad < kQuads; ++quad) pieces.of[quad] = pieces_of(kTraits.bits, quad);
      return pieces;
    }
    ();

    // Its word, with the piece at bit `to` of each byte.
    ABYSSAL_INLINE U moved(CodePiece piece, int to, int v) const {
      const U bytes = word(v, piece.word);
      return piece.at < to ? bytes << (to - piece.at) : bytes >> (piece.at - to);
    }

    ABYSSAL_INLINE I stored_codes(int quad, int v) const {
      if constexpr (kGrid) return Isa::nibbles(I(words_[v][quad / 2]), quad % 2 == 1);
      if constexpr (kTraits.bits == 8) return I(word(v, quad));
      const auto alone = [&](CodePiece piece, int to) ABYSSAL_INLINE_LAMBDA {
        if (piece.bits == 4) return U(Isa::nibbles(I(word(v, piece.word)), piece.at == 4));
        return moved(piece, to, v) & (((1U << piece.bits) - 1) * 0x01010101 << to);
      };
      const QuadPieces pieces = kPieces.of[quad];
      const U low = alone(pieces.low, 0);
      return I(pieces.high.bits > 0 ? low | alone(pieces.high, pieces.low.bits) : low);
    }

    template <int kShift, int kMask>
    ABYSSAL_INLINE static I look_up(I codes) {
      static constexpr LevelTable kTable = level_table(kTraits, kCentre, kShift, kMask);
      return Isa::template lookup<((1 << kTraits.bits) + 15) / 16>(kTable.slices, codes);
    }

    // A table for each place that a code can have spares the masks and most of the shifts.
    ABYSSAL_INLINE U permuted_codes(int quad, int v) const {
      static constexpr LevelTable kTable =
          permute_table(kTraits, kCentre, kGrid ? Entries::kCodeBits | 8 : (1 << kTraits.bits) - 1);
      const auto [low, high] = kPieces.of[quad];
      const U own = kGrid ? words_[v][low.word] : word(v, low.word);
      if (high.bits == 0 && low.at + low.bits <= 6)
        return Isa::permute(kTable.slices[low.at / low.bits], own);
      if (high.bits == 0) return Isa::permute(kTable.slices[0], own >> low.at);
      return Isa::permute(kTable.slices[0],
                          Isa::select_bits(((1U << low.bits) - 1) * 0x01010101, own >> low.at,
                                           moved(high, low.bits, v)));
    }

    ABYSSAL_INLINE I shifted(I codes, int quad, int v) const {
      if constexpr (kTraits.shift > 0) {
        using Bytes = typename Isa::UnsignedBytes;
        const U flags = quad < kQuads / kParts ? flag<0>(v) : flag<kParts - 1>(v);
        codes = I(Bytes(codes) + Bytes(-flags & kTraits.shift * 0x01010101));
      }
      return codes;
    }

    // Bit 3 of each nibble is its sign, and the others may be anything.
    template <int kWord>
    ABYSSAL_INLINE U signs(int v) const {
      if constexpr (kTraits.signs.bits == 1) {
        return -U(field<kTraits.signs, kWord>(v));
      } else {
        U all = U(field<kTraits.signs, 0>(v));
        if constexpr (kTraits.signs.bits == 28) {
          U parity = all ^ all << 16;
          parity ^= parity << 8;
          all |= (parity ^ parity << 4) & 0xF0000000;
        }
        return all << (3 - kWord);
      }
    }

    ABYSSAL_INLINE void look_up_entries() {
      typename Entries::Indices indices[Tile::kVectors] = {};
      ABYSSAL_UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        ABYSSAL_UNROLL
        for (int w = 0; w < Entries::kIndexWords; ++w)
          indices[v].low[w] = plane(v, kTraits.indices.at + 32 * w);
        if constexpr (kTraits.tops.bits > 0)
          indices[v].tops = bits<kTraits.tops.at, kTraits.tops.bits * kTraits.entries>(v);
        if constexpr (!PermutesBytes<Isa>) Entries::gather(indices[v], words_[v]);
      }
      if constexpr (PermutesBytes<Isa>) Entries::permute(indices, words_);
      ABYSSAL_UNROLL
      for (int v = 0; v < Tile::kVectors; ++v) {
        const U all[] = {signs<0>(v), signs<1>(v), signs<2>(v), signs<3>(v)};
        ABYSSAL_UNROLL
        for (int w = 0; w < 4; ++w) {
          if constexpr (PermutesBytes<Isa>) {
            words_[v][w] = Isa::select_bits(0x88888888, all[w], words_[v][w]);
          } else {
            words_[v][w] |= all[w] & 0x88888888;
          }
        }
      }
    }

    const Tile& tile_;
    Place place_;
    U words_[Tile::kVectors][4];  // Of a grid format, its codes in q4's layout.
  };
};

}  // namespace abyssal::cpu
