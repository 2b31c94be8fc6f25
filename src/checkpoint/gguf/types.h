// The tensor types of GGUF, under the numbers and names of ggml and of ik_llama.cpp.
#pragma once

#include <span>
#include <string>

#include "checkpoint/gguf/stored_block.h"
#include "formats/repack.h"

namespace abyssal::gguf {

constexpr uint32_t kInt8 = 24;   // Only as the bytes of ds4's Engram tables.
constexpr uint32_t kInt32 = 26;  // The type of tables, which are read as floats.

struct Type {
  // Where the format has a scale for each row, the row starts with it.
  constexpr int scale_bytes() const {
    const FormatTraits& own = traits(format);
    return own.span == ScaleSpan::kRow ? own.scale_bytes() / kPanelRows : 0;
  }
  int64_t row_bytes(int64_t row_columns) const {
    return scale_bytes() + row_columns / columns * bytes;
  }

  uint32_t number;
  const char* name;
  WeightFormat format;  // Holds its values exactly.
  int columns;          // Of one of its blocks.
  int bytes;            // Of each row in one.
  // Fills a panel from `count` blocks of 16 whole rows, which start at block `first`. Returns false
  // if a weight would not be finite. Floats have none.
  bool (*repack)(PlainRows rows, int first, int count, std::byte* panel) = nullptr;
  int rows = 1;  // Interleaved in a block.
};

// kDecode(in, out) writes one of the type's blocks, with its scales unless those are the row's.
template <WeightFormat kFormat, int kColumns, int kBytes, auto kDecode, int kRows>
[[gnu::flatten]] bool repack_blocks(PlainRows rows, int first, int count, std::byte* panel) {
  constexpr int kScaleBytes = Type{0, "", kFormat, kColumns, kBytes}.scale_bytes();
  using Scale = std::conditional_t<kScaleBytes == 4, uint32_t, uint16_t>;
  bool is_finite = true;
  Lookahead ahead(rows.first, panel, kPanelRows * rows.stride);
  for (int64_t row = 0; row < kPanelRows; row += kLaneRows) {
    PanelWriter<kFormat> out(panel, row);
    StoredBlock in{rows.first + row * rows.stride, rows.stride};
    if constexpr (kScaleBytes > 0) out.header(kRows == 1 ? in.u32(0) : in.across<Scale>(0));
    in.bytes += kRows * (kScaleBytes + int64_t{first} * kBytes);
    for (int i = 0; i < count; ++i, in.bytes += int64_t{kRows} * kBytes) {
      ahead.advance<kLaneRows * kBytes>();
      kDecode(in, out);
    }
    is_finite &= out.is_finite();
  }
  return is_finite;
}

template <WeightFormat kFormat, int kColumns, int kBytes, auto kDecode, int kRows = 1>
constexpr Type block_type(uint32_t number, const char* name) {
  return {number,   name,   kFormat,
          kColumns, kBytes, repack_blocks<kFormat, kColumns, kBytes, kDecode, kRows>,
          kRows};
}

std::span<const Type> ggml_types();
std::span<const Type> ik_types();

// Null for one that we don't read.
const Type* find_type(uint32_t number);
std::string type_name(uint32_t number);

}  // namespace abyssal::gguf
