#pragma once

#include <cstddef>

#include "backend/specs.h"

namespace abyssal {

// The bytes of one record: `coded` values in the cache's format, then one float scale for each
// `scale_group` of them if that is 8 bits wide, then `tail` values in BF16. The tail is an 8-bit
// record's rotary part, so 512 + 64 in FP8 is DeepSeek's 656-byte row.
struct RecordLayout {
  explicit RecordLayout(const RecordSpec& spec);

  void encode(const float* values, std::byte* record) const;
  void decode(const std::byte* record, float* values) const;

  CacheFormat format;
  int coded;
  int tail = 0;
  int scale_group = 0;
  int scales_offset = 0;
  int tail_offset = 0;
  int bytes = 0;
};

}  // namespace abyssal
