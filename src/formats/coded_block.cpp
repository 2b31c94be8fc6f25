#include "formats/coded_block.h"

#include <cmath>

namespace abyssal {
namespace {

using Codes = std::array<uint8_t, kBlockColumns>;
using Quads = std::array<uint32_t, kQuads>;  // Four codes in each.

Quads plain_codes(const FormatTraits& format, const CodedBlock& block) {
  const auto piece = [&](const CodePiece& piece) {
    return load<uint32_t>(&block.bits[format.bytes], piece.word) >> piece.at & piece.mask();
  };
  Quads quads{};
  for (int quad = 0; quad < kQuads; ++quad) {
    const auto [low, high] = pieces_of(format.bits, quad);
    quads[quad] = piece(low) | piece(high) << low.bits;
  }
  return quads;
}

Quads grid_codes(const FormatTraits& format, const CodedBlock& block) {
  constexpr uint32_t kEachNibble = 0x11111111;
  const auto entry = [&](int index) {
    return format.grid[block.get(format.indices, index) | block.get(format.tops, index) << 8];
  };
  Quads quads{};
  for (int w = 0; w < kQuads / 2; ++w) {
    uint32_t signs = format.signs.bits == 1 ? block.get(format.signs, w) * kEachNibble
                                            : block.get(format.signs) >> w & kEachNibble;
    if (format.signs.bits == 28) signs |= (std::popcount(signs) & 1U) << 28;
    const uint32_t word =
        (format.entries == 4 ? entry(w) : entry(2 * w) | entry(2 * w + 1) << 4) | signs << 3;
    quads[2L * w] = word & 0x0F0F0F0F;
    quads[2L * w + 1] = word >> 4 & 0x0F0F0F0F;
  }
  return quads;
}

float scale_of(const FormatTraits& format, const CodedBlock& block) {
  if (format.scale == ScaleType::kF32) return float_of(block.scale);
  if (format.scale == ScaleType::kF16) return from_f16(block.scale) * format.unit;
  return std::ldexp(format.unit, static_cast<int>(block.scale) - 127);
}

}  // namespace

int CodedBlock::get(const Field& field, int index) const {
  if (field.bits == 0) return 0;
  const int at = field.at + index * field.stride;
  const uint64_t top = load<uint64_t>(&bits[at / 8]) << (64 - field.bits - at % 8);
  return static_cast<int>(field.is_signed ? static_cast<int64_t>(top) >> (64 - field.bits)
                                          : top >> (64 - field.bits));
}

Levels levels_of(WeightFormat format, const CodedBlock& block) {
  const FormatTraits& own = traits(format);
  const auto codes = std::bit_cast<Codes>(own.coding == Coding::kGrid ? grid_codes(own, block)
                                                                      : plain_codes(own, block));
  Levels out{};
  for (int half = 0; half < 2; ++half) {
    const int part = half % own.parts;
    const int field = own.factors.bits > 0 ? block.get(own.factors, part) : 1;
    out.scales[half] = scale_of(own, block) * (own.odd_factors ? 2 * field + 1 : field);
    out.bases[half] = -(from_f16(block.minimum) * block.get(own.minima, part));
    const int added = own.shift * block.get(own.flags, part) - own.offset;
    for (int c = half * Levels::kHalf; c < (half + 1) * Levels::kHalf; ++c)
      out.levels[c] = (own.coding == Coding::kLinear ? codes[c] : own.levels[codes[c]]) + added;
  }
  return out;
}

void read_coded_blocks(const MatrixLayout& layout, const std::byte* panel, int first_row, int rows,
                       CodedBlock* out) {
  const BlockLayout places(layout);
  for (int r = first_row; r < first_row + rows; ++r) {
    for (int index = 0, end = layout.scales_per_row(); index < end; ++index)
      *out++ = places.read(panel, r, index);
  }
}

BlockLayout::BlockLayout(const MatrixLayout& layout)
    : traits_(traits(layout.format)),
      span_bits_(std::countr_zero(static_cast<unsigned>(layout.span_columns() / kBlockColumns))),
      words_(traits_.words()),
      scale_bytes_(traits_.scale_bytes()),
      header_bytes_(traits_.header_bytes()),
      block_bytes_(traits_.block_bytes()) {}

int64_t BlockLayout::header(int64_t index) const {
  return body(index >> span_bits_ << span_bits_) - header_bytes_;
}

int64_t BlockLayout::body(int64_t index) const {
  return index * block_bytes_ + ((index >> span_bits_) + 1) * header_bytes_;
}

CodedBlock BlockLayout::read(const std::byte* panel, int r, int index) const {
  CodedBlock block;
  const std::byte* in = panel + body(index);
  for (int i = 0; i < traits_.bytes; ++i, in += kPanelRows) block.bits[i] = in[r];
  for (int w = 0; w < words_; ++w)
    store(&block.bits[traits_.bytes], w, load<uint32_t>(in, w * kPanelRows + r));

  in = panel + header(index);
  block.scale = traits_.scale == ScaleType::kF16   ? load<uint16_t>(in, r)
                : traits_.scale == ScaleType::kF32 ? load<uint32_t>(in, r)
                                                   : load<uint8_t>(in, r);
  in += scale_bytes_;
  if (traits_.minima.bits > 0) block.minimum = load<uint16_t>(in, r);
  for (int part = 0; traits_.has_group_flags() && part < traits_.parts; ++part) {
    block.set(traits_.flags, part,
              load<uint8_t>(in, part * kPanelRows + r) >> index % (1 << span_bits_));
  }
  return block;
}

void BlockLayout::write(const CodedBlock& block, std::byte* panel, int r, int index) const {
  std::byte* out = panel + body(index);
  for (int i = 0; i < traits_.bytes; ++i, out += kPanelRows) out[r] = block.bits[i];
  for (int w = 0; w < words_; ++w)
    store(out, w * kPanelRows + r, load<uint32_t>(&block.bits[traits_.bytes], w));

  const int position = index & ((1 << span_bits_) - 1);
  out = panel + header(index);
  for (int part = 0; traits_.has_group_flags() && part < traits_.parts; ++part) {
    std::byte& flags = out[scale_bytes_ + part * kPanelRows + r];
    flags = (position == 0 ? std::byte{0} : flags) |
            static_cast<std::byte>(block.get(traits_.flags, part) << position);
  }
  if (position > 0) return;
  if (traits_.scale == ScaleType::kF16) store<uint16_t>(out, r, block.scale);
  if (traits_.scale == ScaleType::kF32) store<uint32_t>(out, r, block.scale);
  if (traits_.scale == ScaleType::kE8M0) store<uint8_t>(out, r, block.scale);
  if (traits_.minima.bits > 0) store(out + scale_bytes_, r, block.minimum);
}

}  // namespace abyssal
