// Decoders for ik_llama.cpp's own types. Above each are its fields in file order, with their bytes.
#include "checkpoint/gguf/types.h"

namespace abyssal::gguf {
namespace {

using enum WeightFormat;

// The codes of a row that isn't interleaved: their low bits from `at`, and then any others.
template <int kBits>
RowQuads plain_codes(StoredBlock in, int at, int b) {
  if constexpr (kBits == 2) return in.planes(at, 2, b);
  if constexpr (kBits == 3) return in.planes(at, 2, b) | in.planes(at + 64, 1, b) << 2;
  if constexpr (kBits == 4) return in.nibbles(at, b);
  if constexpr (kBits > 4) return in.planes(at, 4, b) | in.planes(at + 128, kBits - 4, b) << 4;
}

// Four rows take turns, a quad's bytes at a time. With nibbles, the even quads come first.
template <int kBits>
RowQuads interleaved_codes(StoredBlock in, int at, int b) {
  constexpr int kLow = kBits < 4 ? 2 : 4;
  constexpr int kPerByte = 8 / kLow;
  const auto quad = [&](int from, int bits, int index) {
    return in.across<uint32_t>(at + from) >> index * bits & CodePiece{.bits = bits}.mask();
  };
  RowQuads out;
#pragma GCC unroll 8
  for (int slot = 0; slot < kQuads; ++slot) {
    RowWords codes = quad(16 * (kLow * b + slot / kPerByte), kLow, slot % kPerByte);
    if (kBits > kLow) codes |= quad(128 * kLow + 16 * b, 1, slot) << kLow;
    out.words[kLow == 2 ? slot : slot % 4 * 2 + slot / 4] = codes;
  }
  return out;
}

// In IQ2_K to IQ5_K, a factor is a nibble with 0 to 2 bits above it. IQ3_K's one is a sign, and
// -(2n + 1) is 2(~n) + 1.
constexpr int top_bits(int code_bits) { return std::min(code_bits - 2, 2); }

RowWords factor_of(int code_bits, RowWords nibble, RowWords top) {
  return code_bits == 2 ? nibble - 8 : code_bits == 3 ? nibble ^ -top : (nibble | top << 4) - 32;
}

// Scale 2, flags 2, the factors' top bits 0 to 4 and nibbles 8, codes. IQ6_K's factors are bytes.
template <WeightFormat kFormat>
void decode_iq_k(StoredBlock in, PanelWriter<kFormat>& out) {
  constexpr FormatTraits kOwn = traits(kFormat);
  constexpr int kTop = top_bits(kOwn.bits);
  constexpr int kNibbles = 4 + 2 * kTop;
  out.header(in.u16(0));
  out.eight([&](int b, RowBlock<kFormat>& block) {
    block.set_codes(plain_codes<kOwn.bits>(in, kFormat == kIq6K ? 20 : kNibbles + 8, b));
    for (int part = 0, i = 2 * b; part < 2; ++part, ++i) {
      block.set(kOwn.flags, part, in.field(2, 1, i));
      block.set(kOwn.factors, part,
                kFormat == kIq6K
                    ? in.u8(4 + i)
                    : factor_of(kOwn.bits, in.field(kNibbles, 4, i), in.field(4, kTop, i)));
    }
  });
}

// The same fields for four rows. A byte of flags serves one part of all of a row's blocks, and
// consecutive factors lie in consecutive bytes.
template <WeightFormat kFormat>
void decode_k_r4(StoredBlock in, PanelWriter<kFormat>& out) {
  constexpr FormatTraits kOwn = traits(kFormat);
  constexpr int kTop = top_bits(kOwn.bits);
  constexpr int kTopBytes = std::max(8 * kTop, 4);
  constexpr int kNibbles = 16 + 8 * kTop;
  const auto field = [&](int at, int bits, int index) {
    return in.across<uint8_t>(at) >> index * bits & ((1U << bits) - 1);
  };
  out.header(in.across<uint16_t>(0));
  out.eight([&](int b, RowBlock<kFormat>& block) {
    block.set_codes(interleaved_codes<kOwn.bits>(in, kNibbles + 32, b));
    for (int part = 0, i = 8 * b; part < 2; ++part, i += 4) {
      block.set(kOwn.flags, part, field(8 + i % 8, 1, b));
      block.set(kOwn.factors, part,
                factor_of(kOwn.bits, field(kNibbles + i % 32, 4, i / 32),
                          field(16 + i % kTopBytes, kTop, i / kTopBytes)));
    }
  });
}

// Flags 1, the factors' fifth bits 1 and nibbles 4, codes 64.
void decode_iq2_ks(StoredBlock in, PanelWriter<kIq2Ks>& out) {
  out.eight([&](int b, RowBlock<kIq2Ks>& block) {
    block.set(traits(kIq2Ks).flags, 0, in.field(0, 1, b));
    block.set(traits(kIq2Ks).factors, 0, (in.field(2, 4, b) | in.field(1, 1, b) << 4) - 16);
    block.set_codes(plain_codes<2>(in, 6, b));
  });
}

// The factors' fifth bits 1, flags 1, the factors' nibbles 4 with the low ones first, codes 96.
void decode_iq3_ks(StoredBlock in, PanelWriter<kIq3Ks>& out) {
  out.eight([&](int b, RowBlock<kIq3Ks>& block) {
    block.set(traits(kIq3Ks).flags, 0, in.field(1, 1, b));
    block.set(traits(kIq3Ks).factors, 0,
              (in.field(2 + b % 4, 4, b / 4) | in.field(0, 1, b) << 4) - 16);
    block.set_codes(plain_codes<3>(in, 6, b));
  });
}

// Bytes of a flag below a factor 8, codes.
template <WeightFormat kFormat, int kRows>
void decode_ks(StoredBlock in, PanelWriter<kFormat>& out) {
  constexpr FormatTraits kOwn = traits(kFormat);
  out.eight([&](int b, RowBlock<kFormat>& block) {
    const RowWords both = kRows == 1 ? in.u8(b) : in.across<uint8_t>(kRows * b);
    block.set(kOwn.flags, 0, both);
    block.set(kOwn.factors, 0, both / 2 - 64);
    block.set_codes(kRows == 1 ? plain_codes<kOwn.bits>(in, 8, b)
                               : interleaved_codes<kOwn.bits>(in, 32, b));
  });
}

constexpr Type kIkTypes[] = {
    block_type<kIq2K, 256, 76, decode_iq_k<kIq2K>>(137, "IQ2_K"),
    block_type<kIq3K, 256, 110, decode_iq_k<kIq3K>>(138, "IQ3_K"),
    block_type<kIq4K, 256, 144, decode_iq_k<kIq4K>>(139, "IQ4_K"),
    block_type<kIq5K, 256, 176, decode_iq_k<kIq5K>>(140, "IQ5_K"),
    block_type<kIq6K, 256, 212, decode_iq_k<kIq6K>>(141, "IQ6_K"),
    block_type<kIq2Ks, 256, 70, decode_iq2_ks>(145, "IQ2_KS"),
    block_type<kIq3Ks, 256, 102, decode_iq3_ks>(156, "IQ3_KS"),
    block_type<kIq4Ks, 256, 136, decode_ks<kIq4Ks, 1>>(144, "IQ4_KS"),
    block_type<kIq5Ks, 256, 168, decode_ks<kIq5Ks, 1>>(152, "IQ5_KS"),
    block_type<kIq2K, 256, 76, decode_k_r4<kIq2K>, 4>(337, "IQ2_K_R4"),
    block_type<kIq3K, 256, 110, decode_k_r4<kIq3K>, 4>(338, "IQ3_K_R4"),
    block_type<kIq4K, 256, 144, decode_k_r4<kIq4K>, 4>(339, "IQ4_K_R4"),
    block_type<kIq5K, 256, 176, decode_k_r4<kIq5K>, 4>(340, "IQ5_K_R4"),
    block_type<kIq4Ks, 256, 136, decode_ks<kIq4Ks, 4>, 4>(344, "IQ4_KS_R4"),
    block_type<kIq5Ks, 256, 168, decode_ks<kIq5Ks, 4>, 4>(352, "IQ5_KS_R4"),
};

}  // namespace

std::span<const Type> ik_types() { return kIkTypes; }

}  // namespace abyssal::gguf
