// Decoders for the types of ggml. Above each are its fields in file order, with their bytes.
#include "checkpoint/gguf/types.h"

namespace abyssal::gguf {
namespace {

using enum WeightFormat;

// Scale 2, perhaps an f16 that is added, perhaps fifth bits 4, nibbles 16.
template <WeightFormat kFormat>
void decode_small(StoredBlock in, CodedBlock* out) {
  constexpr FormatTraits kOwn = traits(kFormat);
  constexpr int kFifths = kOwn.minima.bits > 0 ? 4 : 2;
  out->scale = in.u16(0);
  if (kOwn.minima.bits > 0) {
    out->minimum = in.u16(2) ^ 0x8000;
    out->set(kOwn.factors, 0, 1);
    out->set(kOwn.minima, 0, 1);
  }
  Quads codes = in.nibbles(kFifths + (kOwn.bits == 5 ? 4 : 0));
  // The product copies bit i of a nibble to bit 4 of byte i.
  for (int q = 0; kOwn.bits == 5 && q < kQuads; ++q)
    codes.words[q] |= in.field(kFifths, 4, q) * 0x02040810U & 0x10101010;
  out->set_codes<kFormat>(codes);
}

// Scale 2, codes 32.
void decode_q8(StoredBlock in, CodedBlock* out) {
  out->scale = in.u16(0);
  for (int q = 0; q < kQuads; ++q) store(out->bits.data(), q, in.u32(2 + 4 * q) ^ 0x80808080);
}

// Exponent 1, nibbles 16.
void decode_mxfp4(StoredBlock in, CodedBlock* out) {
  out->scale = in.u8(0);
  out->set_codes<kMxfp4>(in.nibbles(1));
}

// Factors as nibbles 16, codes 64, scale 2, minimum 2.
void decode_q2_k(StoredBlock in, CodedBlock* out) {
  for_eight(out, in.u16(80), [&](int b, CodedBlock& block) {
    block.minimum = in.u16(82);
    block.set({.bits = 16}, 0, in.u16(2 * b));
    block.set_codes<kQ2K>(in.planes(16, 2, b));
  });
}

// Top bits 32, low bits 64, the factors' low nibbles 8 and top bits 4, scale 2.
void decode_q3_k(StoredBlock in, CodedBlock* out) {
  for_eight(out, in.u16(108), [&](int b, CodedBlock& block) {
    for (int part = 0, i = 2 * b; part < 2; ++part, ++i) {
      const int factor = in.field(96 + i % 8, 4, i / 8) | in.field(104 + i % 4, 2, i / 4) << 4;
      block.set(traits(kQ3K).factors, part, factor - 32);
    }
    block.set_codes<kQ3K>(in.planes(32, 2, b) | in.planes(0, 1, b) << 2);
  });
}

// Scale 2, minimum 2, six-bit factors 12, perhaps fifth bits 32, nibbles 128.
template <WeightFormat kFormat>
void decode_k(StoredBlock in, CodedBlock* out) {
  constexpr FormatTraits kOwn = traits(kFormat);
  for_eight(out, in.u16(0), [&](int b, CodedBlock& block) {
    block.minimum = in.u16(2);
    for (int which = 0; which < 2; ++which) {
      const int first = in.u8(4 + b % 4 + 4 * which);
      block.set(which == 0 ? kOwn.factors : kOwn.minima, 0,
                b < 4 ? first & 63 : (first >> 6) << 4 | in.field(8 + b, 4, which));
    }
    block.set_codes<kFormat>(kOwn.bits == 4 ? in.planes(16, 4, b)
                                            : in.planes(48, 4, b) | in.planes(16, 1, b) << 4);
  });
}

// Nibbles 128, in which blocks two apart share their bytes, top bits 64, factors 16, scale 2.
void decode_q6_k(StoredBlock in, CodedBlock* out) {
  for_eight(out, in.u16(208), [&](int b, CodedBlock& block) {
    block.set({.bits = 16}, 0, in.u16(192 + 2 * b));
    const int plane = b / 4 * 4 + b % 2 * 2 + b % 4 / 2;
    block.set_codes<kQ6K>(in.planes(0, 4, plane) | in.planes(128, 2, b) << 4);
  });
}

// Scale 2, the factors' top bits 2 and low nibbles 4, nibbles 128.
void decode_iq4_xs(StoredBlock in, CodedBlock* out) {
  for_eight(out, in.u16(0), [&](int b, CodedBlock& block) {
    block.set(traits(kIq4Xs).factors, 0, (in.field(4, 4, b) | in.field(2, 2, b) << 4) - 32);
    block.set_codes<kIq4Xs>(in.nibbles(8, b));
  });
}

void set_index(const FormatTraits& format, int entry, int low, int top, CodedBlock& block) {
  block.set(format.indices, entry, low);
  block.set(format.tops, entry, top);
}

// Scale 2, indices 32, and for each block a u16: four index tops, a factor and the sign.
void decode_iq1_s(StoredBlock in, CodedBlock* out) {
  constexpr FormatTraits kOwn = traits(kIq1S);
  for_eight(out, in.u16(0), [&](int b, CodedBlock& block) {
    const int rest = in.u16(34 + 2 * b);
    for (int e = 0; e < 4; ++e) set_index(kOwn, e, in.u8(2 + 4 * b + e), rest >> 3 * e, block);
    block.set(kOwn.factors, 0, rest >> 12);
    block.set(kOwn.signs, 0, rest >> 15);
  });
}

// Indices 32, nibbles of an index top and a sign 16, and four u16s: four factors and a quarter of
// the scale.
void decode_iq1_m(StoredBlock in, CodedBlock* out) {
  constexpr FormatTraits kOwn = traits(kIq1M);
  uint32_t scale = 0;
  for (int i = 0; i < 4; ++i) scale |= in.u16(48 + 2 * i) >> 12 << 4 * i;
  for_eight(out, scale, [&](int b, CodedBlock& block) {
    for (int e = 0; e < 4; ++e) {
      const int rest = in.field(32, 4, 4 * b + e);
      set_index(kOwn, e, in.u8(4 * b + e), rest, block);
      block.set(kOwn.signs, e, rest >> 3);
    }
    for (int part = 0; part < 2; ++part)
      block.set(kOwn.factors, part, in.u16(48 + b / 2 * 2) >> (b % 2 * 6 + 3 * part));
  });
}

// For the signs of eight columns, a bit in the nibble of each.
constexpr std::array<uint32_t, 256> kSignNibbles = [] {
  std::array<uint32_t, 256> table{};
  for (uint32_t signs = 0; signs < 256; ++signs) {
    for (int c = 0; c < 8; ++c) table[signs] |= (signs >> c & 1) << (c % 4 * 8 + (c & 4));
  }
  return table;
}();

// `signs` has four fields of 7 or 8 bits.
void set_signs(const Field& field, uint32_t signs, CodedBlock& block) {
  const int each = field.bits / 4;
  uint32_t word = 0;
  for (int w = 0; w < 4; ++w) word |= kSignNibbles[signs >> each * w & ((1 << each) - 1)] << w;
  block.set(field, 0, static_cast<int>(word));
}

// Scale 2, and for each block its indices and a u32 of signs below a factor. IQ2_XXS keeps those
// together, and IQ3_XXS has all indices first.
template <WeightFormat kFormat>
void decode_xxs(StoredBlock in, CodedBlock* out) {
  constexpr FormatTraits kOwn = traits(kFormat);
  for_eight(out, in.u16(0), [&](int b, CodedBlock& block) {
    for (int e = 0; e < kOwn.entries; ++e) block.set(kOwn.indices, e, in.u8(2 + 8 * b + e));
    const uint32_t rest = in.u32(kFormat == kIq2Xxs ? 6 + 8 * b : 66 + 4 * b);
    set_signs(kOwn.signs, rest, block);
    block.set(kOwn.factors, 0, static_cast<int>(rest >> 28));
  });
}

// Scale 2, u16s of an index below its signs 64, factors 8.
void decode_iq2_xs(StoredBlock in, CodedBlock* out) {
  constexpr FormatTraits kOwn = traits(kIq2Xs);
  for_eight(out, in.u16(0), [&](int b, CodedBlock& block) {
    uint32_t signs = 0;
    for (int e = 0; e < 4; ++e) {
      const int both = in.u16(2 + 8 * b + 2 * e);
      set_index(kOwn, e, both, both >> 8, block);
      signs |= both >> 9 << 7 * e;
    }
    set_signs(kOwn.signs, signs, block);
    for (int part = 0; part < 2; ++part) block.set(kOwn.factors, part, in.field(66 + b, 4, part));
  });
}

// Scale 2, indices 32, signs 32, index tops 8, factors 8.
void decode_iq2_s(StoredBlock in, CodedBlock* out) {
  constexpr FormatTraits kOwn = traits(kIq2S);
  for_eight(out, in.u16(0), [&](int b, CodedBlock& block) {
    for (int e = 0; e < 4; ++e)
      set_index(kOwn, e, in.u8(2 + 4 * b + e), in.field(66 + b, 2, e), block);
    set_signs(kOwn.signs, in.u32(34 + 4 * b), block);
    for (int part = 0; part < 2; ++part) block.set(kOwn.factors, part, in.field(74 + b, 4, part));
  });
}

// Scale 2, indices 64, index tops 8, signs 32, factors 4.
void decode_iq3_s(StoredBlock in, CodedBlock* out) {
  constexpr FormatTraits kOwn = traits(kIq3S);
  for_eight(out, in.u16(0), [&](int b, CodedBlock& block) {
    for (int e = 0; e < 8; ++e)
      set_index(kOwn, e, in.u8(2 + 8 * b + e), in.field(66 + b, 1, e), block);
    set_signs(kOwn.signs, in.u32(74 + 4 * b), block);
    block.set(kOwn.factors, 0, in.field(106, 4, b));
  });
}

// Q4_1 and Q5_1 are K formats whose groups have one block.
constexpr Type kGgmlTypes[] = {
    {0, "F32", kF32, 1, 4},
    {1, "F16", kF16, 1, 2},
    {30, "BF16", kBf16, 1, 2},
    {kInt32, "I32", kF32, 1, 4},
    {2, "Q4_0", kQ4, 32, 18, decode_small<kQ4>},
    {3, "Q4_1", kQ4K, 32, 20, decode_small<kQ4K>},
    {6, "Q5_0", kQ5, 32, 22, decode_small<kQ5>},
    {7, "Q5_1", kQ5K, 32, 24, decode_small<kQ5K>},
    {8, "Q8_0", kQ8, 32, 34, decode_q8},
    {10, "Q2_K", kQ2K, 256, 84, decode_q2_k},
    {11, "Q3_K", kQ3K, 256, 110, decode_q3_k},
    {12, "Q4_K", kQ4K, 256, 144, decode_k<kQ4K>},
    {13, "Q5_K", kQ5K, 256, 176, decode_k<kQ5K>},
    {14, "Q6_K", kQ6K, 256, 210, decode_q6_k},
    {20, "IQ4_NL", kIq4Nl, 32, 18, decode_small<kIq4Nl>},
    {23, "IQ4_XS", kIq4Xs, 256, 136, decode_iq4_xs},
    {39, "MXFP4", kMxfp4, 32, 17, decode_mxfp4},
    {19, "IQ1_S", kIq1S, 256, 50, decode_iq1_s},
    {29, "IQ1_M", kIq1M, 256, 56, decode_iq1_m},
    {16, "IQ2_XXS", kIq2Xxs, 256, 66, decode_xxs<kIq2Xxs>},
    {17, "IQ2_XS", kIq2Xs, 256, 74, decode_iq2_xs},
    {22, "IQ2_S", kIq2S, 256, 82, decode_iq2_s},
    {18, "IQ3_XXS", kIq3Xxs, 256, 98, decode_xxs<kIq3Xxs>},
    {21, "IQ3_S", kIq3S, 256, 110, decode_iq3_s},
};

}  // namespace

std::span<const Type> ggml_types() { return kGgmlTypes; }

}  // namespace abyssal::gguf
