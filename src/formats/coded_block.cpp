#include "formats/coded_block.h"

namespace abyssal {
namespace {

// BlockDecoder's `Row`.
template <WeightFormat kFormat>
struct CodedRow {
  static constexpr FormatTraits kTraits = traits(kFormat);

  uint32_t bytes() const { return load<uint32_t>(block.bits.data()); }
  uint32_t word(int w) const { return load<uint32_t>(&block.bits[kTraits.bytes], w); }
  uint32_t scale() const { return block.scale; }
  uint32_t minimum() const { return block.minimum; }
  static float widen(uint32_t half) { return from_f16(half); }
  static uint32_t entry(int index) { return traits(kFormat).grid[index]; }
  static Octet look_up(Octet codes) {
    auto each = std::bit_cast<std::array<uint8_t, 8>>(codes);
    for (uint8_t& code : each) code = kTraits.levels[code] + 128;
    return std::bit_cast<Octet>(each);
  }

  const CodedBlock& block;
};

template <WeightFormat kFormat>
struct TakeApart {
  static Levels run(const CodedBlock& block) {
    const BlockDecoder<kFormat, CodedRow<kFormat>> decoder({block});
    std::array<Octet, kOctets> octets{};
    for (int octet = 0; octet < kOctets; ++octet) octets[octet] = decoder.levels(octet);
    const PartScale first = decoder.scale(0);
    const PartScale last = decoder.scale(traits(kFormat).parts - 1);
    return {std::bit_cast<std::array<int8_t, kBlockColumns>>(octets),
            {first.scale, last.scale},
            {first.base, last.base}};
  }
};

}  // namespace

int CodedBlock::get(const Field& field, int index) const {
  if (field.bits == 0) return 0;
  const int at = field.at + index * field.stride;
  const uint64_t top = load<uint64_t>(&bits[at / 8]) << (64 - field.bits - at % 8);
  return static_cast<int>(field.is_signed ? static_cast<int64_t>(top) >> (64 - field.bits)
                                          : top >> (64 - field.bits));
}

Levels levels_of(WeightFormat format, const CodedBlock& block) {
  return with_format<kIntegerFormats, TakeApart>(format, block);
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
      places_(BlockPlaces::of(layout)),
      words_(traits_.words()),
      scale_bytes_(traits_.scale_bytes()) {}

CodedBlock BlockLayout::read(const std::byte* panel, int r, int index) const {
  CodedBlock block;
  const std::byte* in = panel + places_.body(index);
  for (int i = 0; i < traits_.bytes; ++i, in += kPanelRows) block.bits[i] = in[r];
  for (int w = 0; w < words_; ++w)
    store(&block.bits[traits_.bytes], w, load<uint32_t>(in, w * kPanelRows + r));

  in = panel + places_.header(index);
  block.scale = traits_.scale == ScaleType::kF16   ? load<uint16_t>(in, r)
                : traits_.scale == ScaleType::kF32 ? load<uint32_t>(in, r)
                                                   : load<uint8_t>(in, r);
  in += scale_bytes_;
  if (traits_.minima.bits > 0) block.minimum = load<uint16_t>(in, r);
  for (int part = 0; traits_.has_group_flags() && part < traits_.parts; ++part) {
    block.set(traits_.flags, part,
              load<uint8_t>(in, part * kPanelRows + r) >> places_.in_span(index));
  }
  return block;
}

void BlockLayout::write(const CodedBlock& block, std::byte* panel, int r, int index) const {
  std::byte* out = panel + places_.body(index);
  for (int i = 0; i < traits_.bytes; ++i, out += kPanelRows) out[r] = block.bits[i];
  for (int w = 0; w < words_; ++w)
    store(out, w * kPanelRows + r, load<uint32_t>(&block.bits[traits_.bytes], w));

  const int position = places_.in_span(index);
  out = panel + places_.header(index);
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
