// Number formats, and the constants of their byte layouts. Kernels include this, so it has no code.
#pragma once

#include <cstdint>

namespace abyssal {

// Q5 to Q6K come only from GGUF files.
enum class WeightFormat : uint8_t { kQ4, kQ8, kQ5, kQ4K, kQ5K, kQ6K, kFp8, kBf16, kF16, kF32 };
enum class CacheFormat : uint8_t { kQ8, kFp8, kBf16, kF16, kF32 };  // F16 only in callers' caches.

// A packed matrix is a run of panels of 16 rows, on every CPU. A panel is laid out along the
// columns with the rows innermost, so that a vector's lanes are rows and no kernel sums across
// lanes:
//
//   f32, f16  [column][row]
//   bf16      [column / 2][row][2]
//   fp8       blocks of `scale_group` columns: f32 scales [row], E4M3 codes [column][row]
//   q8        blocks of 32 columns: f16 scales [row], bytes [column / 4][row][4] holding code + 128
//   q4        blocks of 32 columns: f16 scales [row], bytes [column / 8][row][4] holding code + 8,
//             the first four of those eight columns in the low nibbles
//   q5        as q4 with code + 16, then bytes [row][4]: bit q of byte j tops column 4q + j
//   q4_k      groups of `scale_group` columns: f16 scales [row], f16 minima [row], then blocks of
//             32 columns: int8 factors [2][row] of the scale and of the minimum, nibbles as in q4
//   q5_k      as q4_k, with q5's fifth bits in each block
//   q6_k      groups of `scale_group` columns: f16 scales [row], then blocks of 32 columns: int8
//             factors [2][row] for 16 columns each, the low nibbles of code + 32, and bytes
//             [2][row][4] whose bits 2q and 2q + 1 top column 4q + j of those 16
//
// Rows are padded with zeros to 16 and columns to 32. Converted files hold these bytes.
constexpr int kPanelRows = 16;
constexpr int kBlockColumns = 32;
constexpr int kMaxScaleGroup = 128;
constexpr int kBlockScaleBytes = kPanelRows * 2;
constexpr int kQ4BlockBytes = kBlockScaleBytes + kPanelRows * kBlockColumns / 2;
constexpr int kQ8BlockBytes = kBlockScaleBytes + kPanelRows * kBlockColumns;
constexpr int kFp8ScaleBytes = kPanelRows * 4;
constexpr int kMaxBlockGroup = 256;  // The `scale_group` of the K formats, from 32 up.

struct IntegerCoding {
  int bits;
  int offset;       // How much too high the stored codes are.
  int group_bytes;  // Before the first block of each group. 0: blocks hold their own scales.
  int parts;        // Of a block, each with a scale.
  bool has_minimum;
  int block_bytes = kBlockScaleBytes + kPanelRows * kBlockColumns * bits / 8;
};

// By WeightFormat.
constexpr IntegerCoding kIntegerCodings[] = {{4, 8, 0, 1, false},
                                             {8, 128, 0, 1, false},
                                             {5, 16, 0, 1, false},
                                             {4, 0, 2 * kBlockScaleBytes, 1, true},
                                             {5, 0, 2 * kBlockScaleBytes, 1, true},
                                             {6, 32, kBlockScaleBytes, 2, false}};

}  // namespace abyssal
