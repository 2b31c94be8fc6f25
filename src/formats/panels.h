// How a packed matrix lies in memory. Kernels include this, so it has no code.
#pragma once

#include <cstdint>

namespace abyssal {

enum class CacheFormat : uint8_t { kQ8, kFp8, kBf16, kF16, kF32 };  // F16 only in callers' caches.

// A packed matrix is a run of panels of 16 rows, on every CPU. A panel is laid out along the
// columns with the rows innermost, so that a vector's lanes are rows and no kernel sums across
// lanes:
//
//   f32, f16  [column][row]
//   bf16      [column / 2][row][2]
//   fp8       blocks of `scale_group` columns: f32 scales [row], E4M3 codes [column][row]
//   q8t       [column]: an f32 scale, an f32 that is added, and int8 codes [row]
//   integers  blocks of 32 columns: bytes [byte][row], then 32-bit words [word][row]. Scales [row]
//             come before each block, each group of `scale_group` columns, or the whole panel.
//             traits.h says what the bits mean. The two that weights are rounded to are:
//   q8        f16 scales [row], bytes [column / 4][row][4] holding code + 128
//   q4        f16 scales [row], bytes [column / 8][row][4] holding code + 8, the first four of
//             those eight columns in the low nibbles
//
// Rows are padded with zeros to 16 and columns to 32. Converted files hold these bytes.
constexpr int kPanelRows = 16;
constexpr int kBlockColumns = 32;
constexpr int kQuads = kBlockColumns / 4;  // A word holds its codes four columns at a time.
constexpr int kMaxScaleGroup = 128;
constexpr int kMaxBlockGroup = 256;  // The `scale_group` of integer formats, from 32 up.
constexpr int kBlockScaleBytes = kPanelRows * 2;
constexpr int kQ4BlockBytes = kBlockScaleBytes + kPanelRows * kBlockColumns / 2;
constexpr int kQ8BlockBytes = kBlockScaleBytes + kPanelRows * kBlockColumns;
constexpr int kFp8ScaleBytes = kPanelRows * 4;
constexpr int kQ8tScaleBytes = 8;

}  // namespace abyssal
