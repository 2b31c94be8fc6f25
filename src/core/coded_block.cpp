#include "core/coded_block.h"

namespace abyssal {
namespace {

constexpr int kQuads = kBlockColumns / 4;
constexpr uint32_t kEachByte = 0x01010101;

using Quads = std::array<uint32_t, kQuads>;  // Four codes in each.

// Offsets in a panel.
struct Place {
  Place(const MatrixLayout& layout, int index) {
    const IntegerCoding& coding = coding_of(layout.format);
    const int shift = std::countr_zero(static_cast<unsigned>(layout.scale_group / kBlockColumns));
    const int64_t group = coding.group_bytes > 0 ? index >> shift : 0;
    block = int64_t{index} * coding.block_bytes + (group + 1) * coding.group_bytes;
    scales = coding.group_bytes > 0
                 ? (group << shift) * coding.block_bytes + group * coding.group_bytes
                 : block;
    codes = block + kBlockScaleBytes;
  }

  int64_t scales;
  int64_t block;
  int64_t codes;
};

// A row has one 32-bit word of a block for each bit of a code.
template <int kBits>
void write_codes(const Quads& quads, std::byte* codes, int r) {
  std::array<uint32_t, kBits> words{};
  for (int quad = 0; quad < kQuads; ++quad) {
    if constexpr (kBits == 8) {
      words[quad] = quads[quad];
    } else {
      words[quad / 2] |= (quads[quad] & 15 * kEachByte) << quad % 2 * 4;
      if constexpr (constexpr int kTop = kBits - 4; kTop > 0)
        words[4 + quad * kTop / 8] |= (quads[quad] >> 4 & 15 * kEachByte) << quad * kTop % 8;
    }
  }
  for (int word = 0; word < kBits; ++word) store(codes, word * kPanelRows + r, words[word]);
}

Quads read_codes(int bits, const std::byte* codes, int r) {
  const auto word = [&](int index) { return load<uint32_t>(codes, index * kPanelRows + r); };
  const int top = bits - 4;
  Quads quads{};
  for (int quad = 0; quad < kQuads; ++quad) {
    quads[quad] = bits == 8 ? word(quad) : word(quad / 2) >> quad % 2 * 4 & 15 * kEachByte;
    if (bits == 5 || bits == 6)
      quads[quad] |= (word(4 + quad * top / 8) >> quad * top % 8 & ((1 << top) - 1) * kEachByte)
                     << 4;
  }
  return quads;
}

}  // namespace

std::array<float, kBlockColumns> values_of(WeightFormat format, const CodedBlock& block) {
  const IntegerCoding& coding = coding_of(format);
  const float minimum = coding.has_minimum ? from_f16(block.minimum) * block.factors[1] : 0;
  std::array<float, kBlockColumns> values{};
  for (int half = 0; half < 2; ++half) {
    const float scale = from_f16(block.scale) * block.factors[half % coding.parts];
    for (int c = half * kBlockColumns / 2; c < (half + 1) * kBlockColumns / 2; ++c)
      values[c] = scale * static_cast<float>(block.codes[c] - coding.offset) - minimum;
  }
  return values;
}

CodedBlock read_block(const MatrixLayout& layout, const std::byte* panel, int r, int index) {
  const IntegerCoding& coding = coding_of(layout.format);
  const Place place(layout, index);
  CodedBlock block;
  block.codes =
      std::bit_cast<decltype(block.codes)>(read_codes(coding.bits, panel + place.codes, r));
  block.scale = load<uint16_t>(panel + place.scales, r);
  if (coding.has_minimum) block.minimum = load<uint16_t>(panel + place.scales, kPanelRows + r);
  for (int i = 0; coding.group_bytes > 0 && i < 2; ++i)
    block.factors[i] = load<int8_t>(panel + place.block, i * kPanelRows + r);
  return block;
}

void write_block(const MatrixLayout& layout, const CodedBlock& block, std::byte* panel, int r,
                 int index) {
  const IntegerCoding& coding = coding_of(layout.format);
  const Place place(layout, index);
  const auto quads = std::bit_cast<Quads>(block.codes);
  if (coding.bits == 4) write_codes<4>(quads, panel + place.codes, r);
  if (coding.bits == 5) write_codes<5>(quads, panel + place.codes, r);
  if (coding.bits == 6) write_codes<6>(quads, panel + place.codes, r);
  if (coding.bits == 8) write_codes<8>(quads, panel + place.codes, r);
  store(panel + place.scales, r, block.scale);
  if (coding.has_minimum) store(panel + place.scales, kPanelRows + r, block.minimum);
  for (int i = 0; coding.group_bytes > 0 && i < 2; ++i)
    store(panel + place.block, i * kPanelRows + r, block.factors[i]);
}

}  // namespace abyssal
