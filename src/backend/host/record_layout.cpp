#include "backend/host/record_layout.h"

#include "core/numbers.h"

namespace abyssal {

RecordLayout::RecordLayout(const RecordSpec& spec) : format(spec.format), coded(spec.width()) {
  if (format != CacheFormat::kFp8 && format != CacheFormat::kQ8) {
    bytes = coded * (format == CacheFormat::kF32 ? 4 : 2);
    return;
  }
  // In q8 a shared record has none, since attention in integers wants its value whole.
  const bool shared_fp8 = spec.kind == RecordSpec::Kind::kShared && format == CacheFormat::kFp8;
  tail = spec.latent() || shared_fp8 ? spec.second_width : 0;
  coded -= tail;
  scale_group = format == CacheFormat::kFp8 ? kMaxScaleGroup : kBlockColumns;
  scales_offset = coded;
  tail_offset = scales_offset + ceil_div(coded, scale_group) * 4;
  bytes = tail_offset + tail * 2;
}

void RecordLayout::encode(const float* values, std::byte* record) const {
  if (format == CacheFormat::kF32) {
    std::memcpy(record, values, bytes);
  } else if (format == CacheFormat::kBf16) {
    for (int i = 0, end = coded; i < end; ++i) store(record, i, to_bf16(values[i]));
  } else if (format == CacheFormat::kF16) {
    for (int i = 0, end = coded; i < end; ++i) store(record, i, to_f16(values[i]));
  } else {
    const bool fp8 = format == CacheFormat::kFp8;
    for (int first = 0; first < coded; first += scale_group) {
      const int end = std::min(first + scale_group, coded);
      const float scale = max_magnitude({values + first, values + end}) / (fp8 ? kFp8Max : 127);
      const float inverse = inverse_scale(scale);
      store(record + scales_offset, first / scale_group, scale);
      for (int i = first; i < end; ++i) {
        const float code = values[i] * inverse;
        store<uint8_t>(record, i, fp8 ? to_fp8(code) : round_to_int(code));
      }
    }
    for (int i = 0; i < tail; ++i) store(record + tail_offset, i, to_bf16(values[coded + i]));
  }
}

void RecordLayout::decode(const std::byte* record, float* values) const {
  for (int i = 0; i < coded; ++i) {
    if (format == CacheFormat::kF32) {
      values[i] = load<float>(record, i);
    } else if (format == CacheFormat::kBf16) {
      values[i] = from_bf16(load<uint16_t>(record, i));
    } else if (format == CacheFormat::kF16) {
      values[i] = from_f16(load<uint16_t>(record, i));
    } else {
      const float code = format == CacheFormat::kFp8 ? from_fp8(load<uint8_t>(record, i))
                                                     : static_cast<float>(load<int8_t>(record, i));
      values[i] = code * load<float>(record + scales_offset, i / scale_group);
    }
  }
  for (int i = 0; i < tail; ++i) {
    values[coded + i] = from_bf16(load<uint16_t>(record + tail_offset, i));
  }
}

}  // namespace abyssal
