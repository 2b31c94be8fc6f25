#include "checkpoint/gguf/types.h"

#include <algorithm>
#include <array>

#include "core/error.h"

namespace abyssal::gguf {
namespace {

// Codes are put together eight at a time.
constexpr uint64_t kEachByte = 0x0101010101010101;
using Eights = std::array<uint64_t, kBlockColumns / 8>;

void set_codes(const Eights& eights, CodedBlock& out) {
  out.codes = std::bit_cast<decltype(out.codes)>(eights);
}

// Of each of eight bytes, `count` bits from `first` up.
uint64_t bits(const std::byte* in, int eighth, int first, int count) {
  return load<uint64_t>(in, eighth) >> first & ((1 << count) - 1) * kEachByte;
}

// Bit i becomes the lowest bit of byte i.
uint64_t spread(uint8_t flags) {
  return ((flags * kEachByte & 0x8040201008040201) + 0x7F * kEachByte) >> 7 & kEachByte;
}

// An f16 scale, perhaps an f16 that is added, perhaps 32 fifth bits, and 16 bytes whose low nibbles
// are the first columns.
template <int kBits, bool kAdds>
void decode_small(const std::byte* in, CodedBlock* out) {
  out->scale = load<uint16_t>(in);
  if (kAdds) out->minimum = load<uint16_t>(in, 1) ^ 0x8000;
  const std::byte* fifths = in + (kAdds ? 4 : 2);
  const std::byte* nibbles = fifths + (kBits == 5 ? 4 : 0);
  Eights eights{};
  for (int i = 0; i < 4; ++i) {
    eights[i] = bits(nibbles, i % 2, i / 2 * 4, 4);
    if (kBits == 5) eights[i] |= spread(load<uint8_t>(fifths, i)) << 4;
  }
  set_codes(eights, *out);
}

void decode_q8(const std::byte* in, CodedBlock* out) {
  out->scale = load<uint16_t>(in);
  for (int c = 0; c < kBlockColumns; ++c) out->codes[c] = load<uint8_t>(in + 2, c) ^ 0x80;
}

// Two f16s, 16 six-bit factors in 12 bytes, perhaps 32 bytes of fifth bits, and 32 bytes of nibbles
// for each pair of blocks.
template <int kBits>
void decode_k(const std::byte* in, CodedBlock* out) {
  const auto packed = [&](int index) { return load<uint8_t>(in + 4, index); };
  const std::byte* fifths = in + 16;
  const std::byte* nibbles = fifths + (kBits == 5 ? 32 : 0);
  for (int block = 0; block < 8; ++block, ++out) {
    out->scale = load<uint16_t>(in);
    out->minimum = load<uint16_t>(in, 1);
    for (int which = 0; which < 2; ++which) {
      const int first = packed(block % 4 + 4 * which);
      out->factors[which] = static_cast<int8_t>(
          block < 4 ? first & 63 : (first >> 6) << 4 | (packed(block + 4) >> 4 * which & 15));
    }
    Eights eights{};
    for (int i = 0; i < 4; ++i) {
      eights[i] = bits(nibbles, block / 2 * 4 + i, block % 2 * 4, 4);
      if (kBits == 5) eights[i] |= bits(fifths, i, block, 1) << 4;
    }
    set_codes(eights, *out);
  }
}

// 128 bytes of nibbles, 64 of top bits, 16 factors and an f16. Four blocks share half of the first
// two.
void decode_q6_k(const std::byte* in, CodedBlock* out) {
  for (int block = 0; block < 8; ++block, ++out) {
    out->scale = load<uint16_t>(in + 208);
    out->factors = load<decltype(out->factors)>(in + 192, block);
    const int half = block / 4;
    Eights eights{};
    for (int i = 0; i < 4; ++i) {
      eights[i] = bits(in, half * 8 + block % 2 * 4 + i, block % 4 / 2 * 4, 4) |
                  bits(in + 128, half * 4 + i, block % 4 * 2, 2) << 4;
    }
    set_codes(eights, *out);
  }
}

using enum WeightFormat;

// Q4_1 and Q5_1 are K formats whose groups have one block.
constexpr Type kTypes[] = {
    {0, "F32", kF32, 1, 4},
    {1, "F16", kF16, 1, 2},
    {30, "BF16", kBf16, 1, 2},
    {2, "Q4_0", kQ4, 32, 18, decode_small<4, false>},
    {3, "Q4_1", kQ4K, 32, 20, decode_small<4, true>},
    {6, "Q5_0", kQ5, 32, 22, decode_small<5, false>},
    {7, "Q5_1", kQ5K, 32, 24, decode_small<5, true>},
    {8, "Q8_0", kQ8, 32, 34, decode_q8},
    {12, "Q4_K", kQ4K, 256, 144, decode_k<4>},
    {13, "Q5_K", kQ5K, 256, 176, decode_k<5>},
    {14, "Q6_K", kQ6K, 256, 210, decode_q6_k},
};

struct Refused {
  uint32_t number;
  const char* name;
};

constexpr Refused kRefused[] = {
    {9, "Q8_1"},      {10, "Q2_K"},    {11, "Q3_K"},   {15, "Q8_K"},     {16, "IQ2_XXS"},
    {17, "IQ2_XS"},   {18, "IQ3_XXS"}, {19, "IQ1_S"},  {20, "IQ4_NL"},   {21, "IQ3_S"},
    {22, "IQ2_S"},    {23, "IQ4_XS"},  {24, "I8"},     {25, "I16"},      {26, "I32"},
    {27, "I64"},      {28, "F64"},     {29, "IQ1_M"},  {31, "Q4_0_4_4"}, {32, "Q4_0_4_8"},
    {33, "Q4_0_8_8"}, {34, "TQ1_0"},   {35, "TQ2_0"},  {39, "MXFP4"},    {40, "NVFP4"},
    {41, "Q1_0"},     {42, "Q2_0"},    {43, "F8_E4M3"}};

}  // namespace

const Type* find_type(uint32_t number) {
  const Type* found = std::ranges::find(kTypes, number, &Type::number);
  return found == std::end(kTypes) ? nullptr : found;
}

std::string type_name(uint32_t number) {
  if (const Type* type = find_type(number)) return type->name;
  const Refused* found = std::ranges::find(kRefused, number, &Refused::number);
  return found != std::end(kRefused)
             ? found->name
             : concat("number ", number, ", perhaps one of ik_llama.cpp's own");
}

std::string supported_types() {
  std::string names;
  for (const Type& type : kTypes) names += concat(names.empty() ? "" : ", ", type.name);
  return names;
}

}  // namespace abyssal::gguf
