// Decoders for the types of ggml. Above each are its fields in file order, with their bytes.
#include "checkpoint/gguf/types.h"

namespace abyssal::gguf {
namespace {

using enum WeightFormat;

// Scale 2, perhaps an f16 that is added, perhaps fifth bits 4, nibbles 16.
template <WeightFormat kFormat>
void decode_small(StoredBlock in, PanelWriter<kFormat>& out) {
  constexpr FormatTraits kOwn = traits(kFormat);
  constexpr int kFifths = kOwn.minima.bits > 0 ? 4 : 2;
  RowBlock<kFormat> block;
  if constexpr (kOwn.minima.bits > 0) {
    block.set(kOwn.factors, 0, RowWords{} + 1);
    block.set(kOwn.minima, 0, RowWords{} + 1);
  }
  RowQuads codes = in.nibbles(kFifths + (kOwn.bits == 5 ? 4 : 0));
  if constexpr (kOwn.bits == 5) {
#pragma GCC unroll 8
    for (int q = 0; q < kQuads; ++q) {
      // Bit i of a nibble goes to bit 4 of byte i.
      const RowWords fifths = in.field(kFifths, 4, q) << 4;
      const RowWords twice = fifths | fifths << 7;
      codes.words[q] |= (twice | twice << 14) & 0x10101010;
    }
  }
  block.set_codes(codes);
  out.header(in.u16(0), in.u16(2) ^ 0x8000);
  out.block(block);
}

// Scale 2, codes 32.
void decode_q8(StoredBlock in, PanelWriter<kQ8>& out) {
  RowBlock<kQ8> block;
#pragma GCC unroll 8
  for (int q = 0; q < kQuads; ++q) block.words[q] = in.quad(2, q, 8, 0) ^ 0x80808080;
  out.header(in.u16(0));
  out.block(block);
}

// Exponent 1, nibbles 16.
void decode_mxfp4(StoredBlock in, PanelWriter<kMxfp4>& out) {
  RowBlock<kMxfp4> block;
  block.set_codes(in.nibbles(1));
  out.header(in.u8(0));
  out.block(block);
}

// Factors as nibbles 16, codes 64, scale 2, minimum 2.
void decode_q2_k(StoredBlock in, PanelWriter<kQ2K>& out) {
  out.header(in.u16(80), in.u16(82));
  out.eight([&](int b, RowBlock<kQ2K>& block) {
    block.bytes = in.u16(2 * b);
    block.set_codes(in.planes(16, 2, b));
  });
}

// Top bits 32, low bits 64, the factors' low nibbles 8 and top bits 4, scale 2.
void decode_q3_k(StoredBlock in, PanelWriter<kQ3K>& out) {
  out.header(in.u16(108));
  out.eight([&](int b, RowBlock<kQ3K>& block) {
    for (int part = 0, i = 2 * b; part < 2; ++part, ++i) {
      const RowWords factor = in.field(96 + i % 8, 4, i / 8) | in.field(104 + i % 4, 2, i / 4) << 4;
      block.set(traits(kQ3K).factors, part, factor - 32);
    }
    block.set_codes(in.planes(32, 2, b) | in.planes(0, 1, b) << 2);
  });
}

// Scale 2, minimum 2, six-bit factors 12, perhaps fifth bits 32, nibbles 128.
template <WeightFormat kFormat>
void decode_k(StoredBlock in, PanelWriter<kFormat>& out) {
  constexpr FormatTraits kOwn = traits(kFormat);
  out.header(in.u16(0), in.u16(2));
  out.eight([&](int b, RowBlock<kFormat>& block) {
    for (int which = 0; which < 2; ++which) {
      const RowWords first = in.u8(4 + b % 4 + 4 * which);
      block.set(which == 0 ? kOwn.factors : kOwn.minima, 0,
                b < 4 ? first & 63 : (first >> 6) << 4 | in.field(8 + b, 4, which));
    }
    block.set_codes(kOwn.bits == 4 ? in.planes(16, 4, b)
                                   : in.planes(48, 4, b) | in.planes(16, 1, b) << 4);
  });
}

// Nibbles 128, in which blocks two apart share their bytes, top bits 64, factors 16, scale 2.
void decode_q6_k(StoredBlock in, PanelWriter<kQ6K>& out) {
  out.header(in.u16(208));
  out.eight([&](int b, RowBlock<kQ6K>& block) {
    block.bytes = in.u16(192 + 2 * b);
    const int plane = b / 4 * 4 + b % 2 * 2 + b % 4 / 2;
    block.set_codes(in.planes(0, 4, plane) | in.planes(128, 2, b) << 4);
  });
}

// Scale 2, the factors' top bits 2 and low nibbles 4, nibbles 128.
void decode_iq4_xs(StoredBlock in, PanelWriter<kIq4Xs>& out) {
  out.header(in.u16(0));
  out.eight([&](int b, RowBlock<kIq4Xs>& block) {
    block.set(traits(kIq4Xs).factors, 0, (in.field(4, 4, b) | in.field(2, 2, b) << 4) - 32);
    block.set_codes(in.nibbles(8, b));
  });
}

// Scale 2, indices 32, and for each block a u16: four index tops, a factor and the sign.
void decode_iq1_s(StoredBlock in, PanelWriter<kIq1S>& out) {
  constexpr FormatTraits kOwn = traits(kIq1S);
  out.header(in.u16(0));
  out.eight([&](int b, RowBlock<kIq1S>& block) {
    const RowWords rest = in.u16(34 + 2 * b);
    block.words[0] = in.u32(2 + 4 * b);
    block.set({kOwn.tops.at, 4 * kOwn.tops.bits}, 0, rest);
    block.set(kOwn.factors, 0, rest >> 12);
    block.set(kOwn.signs, 0, rest >> 15);
  });
}

// Indices 32, nibbles of an index top and a sign 16, and four u16s: four factors and a quarter of
// the scale.
void decode_iq1_m(StoredBlock in, PanelWriter<kIq1M>& out) {
  constexpr FormatTraits kOwn = traits(kIq1M);
  RowWords scale = {};
  for (int i = 0; i < 4; ++i) scale |= in.u16(48 + 2 * i) >> 12 << 4 * i;
  out.header(scale);
  out.eight([&](int b, RowBlock<kIq1M>& block) {
    block.words[0] = in.u32(4 * b);
    for (int e = 0; e < 4; ++e) {
      const RowWords rest = in.field(32, 4, 4 * b + e);
      block.set(kOwn.tops, e, rest);
      block.set(kOwn.signs, e, rest >> 3);
    }
    for (int part = 0; part < 2; ++part)
      block.set(kOwn.factors, part, in.u16(48 + b / 2 * 2) >> (b % 2 * 6 + 3 * part));
  });
}

// `signs` has four fields of 7 or 8 bits, each for the eight nibbles of a word.
template <WeightFormat kFormat>
void set_signs(RowWords signs, RowBlock<kFormat>& block) {
  constexpr Field kSigns = traits(kFormat).signs;
  if constexpr (kSigns.bits == 28) {
    signs = (signs & 0x7F) | (signs << 1 & 0x7F00) | (signs << 2 & 0x7F0000) |
            (signs << 3 & 0x7F000000);
  }
  block.set(kSigns, 0, swap_bits(swap_bits(signs, 0x0000CCCC, 14), 0x00AA00AA, 7));
}

// Scale 2, and for each block its indices and a u32 of signs below a factor. IQ2_XXS keeps those
// together, and IQ3_XXS has all indices first.
template <WeightFormat kFormat>
void decode_xxs(StoredBlock in, PanelWriter<kFormat>& out) {
  constexpr FormatTraits kOwn = traits(kFormat);
  out.header(in.u16(0));
  out.eight([&](int b, RowBlock<kFormat>& block) {
    for (int w = 0; w < kOwn.entries / 4; ++w) block.words[w] = in.u32(2 + 8 * b + 4 * w);
    const RowWords rest = in.u32(kFormat == kIq2Xxs ? 6 + 8 * b : 66 + 4 * b);
    set_signs(rest, block);
    block.set(kOwn.factors, 0, rest >> 28);
  });
}

// Scale 2, u16s of an index below its signs 64, factors 8.
void decode_iq2_xs(StoredBlock in, PanelWriter<kIq2Xs>& out) {
  constexpr FormatTraits kOwn = traits(kIq2Xs);
  out.header(in.u16(0));
  out.eight([&](int b, RowBlock<kIq2Xs>& block) {
    RowWords signs = {};
    for (int e = 0; e < 4; ++e) {
      const RowWords both = in.u16(2 + 8 * b + 2 * e);
      block.set(kOwn.indices, e, both);
      block.set(kOwn.tops, e, both >> 8);
      signs |= both >> 9 << 7 * e;
    }
    set_signs(signs, block);
    for (int part = 0; part < 2; ++part) block.set(kOwn.factors, part, in.field(66 + b, 4, part));
  });
}

// Scale 2, indices 32, signs 32, index tops 8, factors 8.
void decode_iq2_s(StoredBlock in, PanelWriter<kIq2S>& out) {
  out.header(in.u16(0));
  out.eight([&](int b, RowBlock<kIq2S>& block) {
    block.bytes = in.u8(74 + b) | in.u8(66 + b) << 8;
    block.words[0] = in.u32(2 + 4 * b);
    set_signs(in.u32(34 + 4 * b), block);
  });
}

// Scale 2, indices 64, index tops 8, signs 32, factors 4.
void decode_iq3_s(StoredBlock in, PanelWriter<kIq3S>& out) {
  out.header(in.u16(0));
  out.eight([&](int b, RowBlock<kIq3S>& block) {
    block.bytes = in.field(106, 4, b) | in.u8(66 + b) << 8;
    for (int w = 0; w < 2; ++w) block.words[w] = in.u32(2 + 8 * b + 4 * w);
    set_signs(in.u32(74 + 4 * b), block);
  });
}

// Q4_1 and Q5_1 are K formats whose groups have one block.
constexpr Type kGgmlTypes[] = {
    {0, "F32", kF32, 1, 4},
    {1, "F16", kF16, 1, 2},
    {30, "BF16", kBf16, 1, 2},
    {kInt32, "I32", kF32, 1, 4},
    block_type<kQ4, 32, 18, decode_small<kQ4>>(2, "Q4_0"),
    block_type<kQ4K, 32, 20, decode_small<kQ4K>>(3, "Q4_1"),
    block_type<kQ5, 32, 22, decode_small<kQ5>>(6, "Q5_0"),
    block_type<kQ5K, 32, 24, decode_small<kQ5K>>(7, "Q5_1"),
    block_type<kQ8, 32, 34, decode_q8>(8, "Q8_0"),
    block_type<kQ2K, 256, 84, decode_q2_k>(10, "Q2_K"),
    block_type<kQ3K, 256, 110, decode_q3_k>(11, "Q3_K"),
    block_type<kQ4K, 256, 144, decode_k<kQ4K>>(12, "Q4_K"),
    block_type<kQ5K, 256, 176, decode_k<kQ5K>>(13, "Q5_K"),
    block_type<kQ6K, 256, 210, decode_q6_k>(14, "Q6_K"),
    block_type<kIq4Nl, 32, 18, decode_small<kIq4Nl>>(20, "IQ4_NL"),
    block_type<kIq4Xs, 256, 136, decode_iq4_xs>(23, "IQ4_XS"),
    block_type<kMxfp4, 32, 17, decode_mxfp4>(39, "MXFP4"),
    block_type<kIq1S, 256, 50, decode_iq1_s>(19, "IQ1_S"),
    block_type<kIq1M, 256, 56, decode_iq1_m>(29, "IQ1_M"),
    block_type<kIq2Xxs, 256, 66, decode_xxs<kIq2Xxs>>(16, "IQ2_XXS"),
    block_type<kIq2Xs, 256, 74, decode_iq2_xs>(17, "IQ2_XS"),
    block_type<kIq2S, 256, 82, decode_iq2_s>(22, "IQ2_S"),
    block_type<kIq3Xxs, 256, 98, decode_xxs<kIq3Xxs>>(18, "IQ3_XXS"),
    block_type<kIq3S, 256, 110, decode_iq3_s>(21, "IQ3_S"),
};

}  // namespace

std::span<const Type> ggml_types() { return kGgmlTypes; }

}  // namespace abyssal::gguf
