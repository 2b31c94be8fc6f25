// Every weight format, described once. Packing, the scalar decoder and the kernels all follow this
// table. Kernels use it only in constant expressions, so that no function here is compiled for
// them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/codebooks.h"
#include "formats/panels.h"

namespace abyssal {

// clang-format off
enum class WeightFormat : uint8_t {
  kQ4, kQ8, kQ5, kQ2K, kQ3K, kQ4K, kQ5K, kQ6K,
  kIq4Nl, kIq4Xs, kMxfp4, kIq2K, kIq3K, kIq4K, kIq5K, kIq6K, kIq2Ks, kIq3Ks, kIq4Ks, kIq5Ks,
  kIq1S, kIq1M, kIq2Xxs, kIq2Xs, kIq2S, kIq3Xxs, kIq3S,
  kQ8T, kFp8, kBf16, kF16, kF32,
};
// clang-format on

enum class Coding : uint8_t {
  kFloat,
  kLinear,  // A level is its code less an offset.
  kTable,   // A code picks its level from a table.
  kGrid,    // An index picks 4 or 8 three-bit codes from a grid, and signs are their fourth bits.
};

enum class ScaleType : uint8_t { kF16, kF32, kE8M0 };
enum class ScaleSpan : uint8_t { kBlock, kGroup, kRow };

// Some equal fields among one row's bits of a block, which count up through its bytes and then its
// words. A signed field lies within one byte.
struct Field {
  int at = 0;
  int bits = 0;  // 0: the format has none.
  int stride = 0;
  bool is_signed = false;
};

// A weight of an integer format is
//
//   scale * unit * factor * (level + shift if flagged) - minimum * minimum's factor
//
// where each of the `parts` of a block has its own two factors and its own flag.
struct FormatTraits {
  WeightFormat format;
  const char* name;
  Coding coding = Coding::kFloat;
  int bits = 0;   // Of a code, or of a float.
  int bytes = 0;  // Before a block's words.
  int offset = 0;
  const int8_t* levels = nullptr;

  ScaleType scale = ScaleType::kF16;
  ScaleSpan span = ScaleSpan::kGroup;
  float unit = 1;
  int parts = 1;
  Field factors = {};
  bool odd_factors = false;  // A field of n then means 2n + 1.
  Field minima = {};         // Their F16 follows the scales.
  int shift = 0;
  // If these come after the words, a panel keeps them after its scales instead, as bytes
  // [part][row] with a bit for each block of the group.
  Field flags = {};

  const uint32_t* grid = nullptr;
  const uint8_t* grid_planes = nullptr;
  int entries = 0;     // In a block.
  Field indices = {};  // Their low bytes, which are whole words.
  Field tops = {};     // Their other bits.
  // One bit for each entry, or a word with the sign of nibble n of the block's word w in bit 4n +
  // w. Where that has only 28 bits, the eighth signs make the count of minus signs even.
  Field signs = {};

  constexpr bool is_integer() const { return coding != Coding::kFloat; }
  constexpr int words() const {
    if (coding != Coding::kGrid) return bits;
    return entries / 4 + (signs.bits > 1 ? 1 : 0);
  }
  constexpr int block_bits() const { return 8 * bytes + 32 * words(); }
  constexpr bool has_group_flags() const { return flags.at >= block_bits(); }

  // These three are of a whole panel.
  constexpr int scale_bytes() const {
    return kPanelRows * (scale == ScaleType::kF32 ? 4 : scale == ScaleType::kF16 ? 2 : 1);
  }
  constexpr int header_bytes() const {
    return scale_bytes() * (minima.bits > 0 ? 2 : 1) + (has_group_flags() ? parts * kPanelRows : 0);
  }
  constexpr int block_bytes() const { return kPanelRows * block_bits() / 8; }

  // No level is further from zero.
  constexpr int largest_level() const {
    if (coding == Coding::kLinear) return offset > 0 ? offset : (1 << bits) - 1;
    int largest = 0;
    for (int code = 0; code < 1 << bits; ++code) {
      const int size = levels[code] < 0 ? -levels[code] : levels[code] + shift;
      if (size > largest) largest = size;
    }
    return largest;
  }
};

// By WeightFormat. Converted files hold the names.
constexpr FormatTraits kFormats[] = {
    {.format = WeightFormat::kQ4,
     .name = "q4",
     .coding = Coding::kLinear,
     .bits = 4,
     .offset = 8,
     .span = ScaleSpan::kBlock},
    {.format = WeightFormat::kQ8,
     .name = "q8",
     .coding = Coding::kLinear,
     .bits = 8,
     .offset = 128,
     .span = ScaleSpan::kBlock},
    {.format = WeightFormat::kQ5,
     .name = "q5",
     .coding = Coding::kLinear,
     .bits = 5,
     .offset = 16,
     .span = ScaleSpan::kBlock},
    {.format = WeightFormat::kQ2K,
     .name = "q2_k",
     .coding = Coding::kLinear,
     .bits = 2,
     .bytes = 2,
     .parts = 2,
     .factors = {0, 4, 8},
     .minima = {4, 4, 8}},
    {.format = WeightFormat::kQ3K,
     .name = "q3_k",
     .coding = Coding::kLinear,
     .bits = 3,
     .bytes = 2,
     .offset = 4,
     .parts = 2,
     .factors = {2, 6, 8, true}},
    {.format = WeightFormat::kQ4K,
     .name = "q4_k",
     .coding = Coding::kLinear,
     .bits = 4,
     .bytes = 2,
     .factors = {0, 8},
     .minima = {8, 8}},
    {.format = WeightFormat::kQ5K,
     .name = "q5_k",
     .coding = Coding::kLinear,
     .bits = 5,
     .bytes = 2,
     .factors = {0, 8},
     .minima = {8, 8}},
    {.format = WeightFormat::kQ6K,
     .name = "q6_k",
     .coding = Coding::kLinear,
     .bits = 6,
     .bytes = 2,
     .offset = 32,
     .parts = 2,
     .factors = {0, 8, 8, true}},

    {.format = WeightFormat::kIq4Nl,
     .name = "iq4_nl",
     .coding = Coding::kTable,
     .bits = 4,
     .levels = kIq4Levels,
     .span = ScaleSpan::kBlock},
    {.format = WeightFormat::kIq4Xs,
     .name = "iq4_xs",
     .coding = Coding::kTable,
     .bits = 4,
     .bytes = 1,
     .levels = kIq4Levels,
     .factors = {0, 8, 0, true}},
    {.format = WeightFormat::kMxfp4,
     .name = "mxfp4",
     .coding = Coding::kTable,
     .bits = 4,
     .levels = kFp4Levels,
     .scale = ScaleType::kE8M0,
     .span = ScaleSpan::kBlock,
     .unit = 0.5},
    {.format = WeightFormat::kIq2K,
     .name = "iq2_k",
     .coding = Coding::kTable,
     .bits = 2,
     .bytes = 1,
     .levels = kIq2Levels,
     .parts = 2,
     .factors = {0, 4, 4, true},
     .shift = 5,
     .flags = {72, 1, 1}},
    {.format = WeightFormat::kIq3K,
     .name = "iq3_k",
     .coding = Coding::kTable,
     .bits = 3,
     .bytes = 2,
     .levels = kIq3Levels,
     .parts = 2,
     .factors = {3, 5, 8, true},
     .odd_factors = true,
     .shift = 4,
     .flags = {0, 1, 8}},
    {.format = WeightFormat::kIq4K,
     .name = "iq4_k",
     .coding = Coding::kTable,
     .bits = 4,
     .bytes = 2,
     .levels = kIq4Levels,
     .parts = 2,
     .factors = {2, 6, 8, true},
     .shift = 4,
     .flags = {0, 1, 8}},
    {.format = WeightFormat::kIq5K,
     .name = "iq5_k",
     .coding = Coding::kTable,
     .bits = 5,
     .bytes = 2,
     .levels = kIq5Levels,
     .parts = 2,
     .factors = {2, 6, 8, true},
     .shift = 2,
     .flags = {0, 1, 8}},
    {.format = WeightFormat::kIq6K,
     .name = "iq6_k",
     .coding = Coding::kTable,
     .bits = 6,
     .bytes = 2,
     .levels = kIq6Levels,
     .parts = 2,
     .factors = {0, 8, 8, true},
     .shift = 1,
     .flags = {208, 1, 1}},
    {.format = WeightFormat::kIq2Ks,
     .name = "iq2_ks",
     .coding = Coding::kTable,
     .bits = 2,
     .bytes = 1,
     .levels = kIq2Levels,
     .span = ScaleSpan::kRow,
     .factors = {3, 5, 0, true},
     .shift = 5,
     .flags = {0, 1}},
    {.format = WeightFormat::kIq3Ks,
     .name = "iq3_ks",
     .coding = Coding::kTable,
     .bits = 3,
     .bytes = 1,
     .levels = kIq3Levels,
     .span = ScaleSpan::kRow,
     .factors = {3, 5, 0, true},
     .shift = 4,
     .flags = {0, 1}},
    {.format = WeightFormat::kIq4Ks,
     .name = "iq4_ks",
     .coding = Coding::kTable,
     .bits = 4,
     .bytes = 1,
     .levels = kIq4Levels,
     .scale = ScaleType::kF32,
     .span = ScaleSpan::kRow,
     .factors = {1, 7, 0, true},
     .odd_factors = true,
     .shift = 4,
     .flags = {0, 1}},
    {.format = WeightFormat::kIq5Ks,
     .name = "iq5_ks",
     .coding = Coding::kTable,
     .bits = 5,
     .bytes = 1,
     .levels = kIq5Levels,
     .scale = ScaleType::kF32,
     .span = ScaleSpan::kRow,
     .factors = {1, 7, 0, true},
     .odd_factors = true,
     .shift = 2,
     .flags = {0, 1}},

    {.format = WeightFormat::kIq1S,
     .name = "iq1_s",
     .coding = Coding::kGrid,
     .bits = 4,
     .bytes = 2,
     .levels = kIq1GridLevels,
     .unit = 0.125,
     .factors = {0, 3},
     .odd_factors = true,
     .grid = kIq1Grid.entries,
     .grid_planes = kIq1Grid.planes,
     .entries = 4,
     .indices = {16, 8, 8},
     .tops = {4, 3, 3},
     .signs = {3, 1, 0}},
    {.format = WeightFormat::kIq1M,
     .name = "iq1_m",
     .coding = Coding::kGrid,
     .bits = 4,
     .bytes = 3,
     .levels = kIq1GridLevels,
     .unit = 0.125,
     .parts = 2,
     .factors = {0, 3, 5},
     .odd_factors = true,
     .grid = kIq1Grid.entries,
     .grid_planes = kIq1Grid.planes,
     .entries = 4,
     .indices = {24, 8, 8},
     .tops = {12, 3, 3},
     .signs = {8, 1, 1}},
    {.format = WeightFormat::kIq2Xxs,
     .name = "iq2_xxs",
     .coding = Coding::kGrid,
     .bits = 4,
     .levels = kIq2GridLevels,
     .unit = 0.125,
     .factors = {60, 4},
     .odd_factors = true,
     .grid = kIq2XxsGrid.entries,
     .grid_planes = kIq2XxsGrid.planes,
     .entries = 4,
     .indices = {0, 8, 8},
     .signs = {32, 28}},
    {.format = WeightFormat::kIq2Xs,
     .name = "iq2_xs",
     .coding = Coding::kGrid,
     .bits = 4,
     .bytes = 1,
     .levels = kIq2GridLevels,
     .unit = 0.125,
     .parts = 2,
     .factors = {0, 4, 68},
     .odd_factors = true,
     .grid = kIq2XsGrid.entries,
     .grid_planes = kIq2XsGrid.planes,
     .entries = 4,
     .indices = {8, 8, 8},
     .tops = {4, 1, 1},
     .signs = {40, 28}},
    {.format = WeightFormat::kIq2S,
     .name = "iq2_s",
     .coding = Coding::kGrid,
     .bits = 4,
     .bytes = 2,
     .levels = kIq2GridLevels,
     .unit = 0.125,
     .parts = 2,
     .factors = {0, 4, 4},
     .odd_factors = true,
     .grid = kIq2SGrid.entries,
     .grid_planes = kIq2SGrid.planes,
     .entries = 4,
     .indices = {16, 8, 8},
     .tops = {8, 2, 2},
     .signs = {48, 32}},
    {.format = WeightFormat::kIq3Xxs,
     .name = "iq3_xxs",
     .coding = Coding::kGrid,
     .bits = 4,
     .levels = kIq3XxsLevels,
     .unit = 0.25,
     .factors = {92, 4},
     .odd_factors = true,
     .grid = kIq3XxsGrid.entries,
     .grid_planes = kIq3XxsGrid.planes,
     .entries = 8,
     .indices = {0, 8, 8},
     .signs = {64, 28}},
    {.format = WeightFormat::kIq3S,
     .name = "iq3_s",
     .coding = Coding::kGrid,
     .bits = 4,
     .bytes = 2,
     .levels = kIq3SLevels,
     .factors = {0, 8},
     .odd_factors = true,
     .grid = kIq3SGrid.entries,
     .grid_planes = kIq3SGrid.planes,
     .entries = 8,
     .indices = {16, 8, 8},
     .tops = {8, 1, 1},
     .signs = {80, 32}},

    // The transpose of an integer matrix, whose scales would otherwise run the wrong way.
    {.format = WeightFormat::kQ8T, .name = "q8t", .bits = 12},
    {.format = WeightFormat::kFp8, .name = "fp8", .bits = 8},
    {.format = WeightFormat::kBf16, .name = "bf16", .bits = 16},
    {.format = WeightFormat::kF16, .name = "f16", .bits = 16},
    {.format = WeightFormat::kF32, .name = "f32", .bits = 32},
};
constexpr int kFormatCount = sizeof kFormats / sizeof kFormats[0];

constexpr const FormatTraits& traits(WeightFormat format) {
#ifdef __CUDA_ARCH__
  // A GPU has no copy of the table. Told to read it, nvcc makes up values and gives no warning, so
  // this stops the assembler instead.
  if (!std::is_constant_evaluated()) asm volatile("a_kernel_reads_the_hosts_table_of_formats;");
#endif
  return kFormats[static_cast<int>(format)];
}

static_assert([] {
  for (const FormatTraits& each : kFormats) {
    if (&traits(each.format) != &each) return false;
  }
  return true;
}());

// Some bits of the four codes of a quad, which lie alike in the four bytes of a word.
struct CodePiece {
  constexpr uint32_t mask() const { return ((1U << bits) - 1) * 0x01010101; }

  int word = 0;
  int at = 0;
  int bits = 0;
};

struct QuadPieces {
  CodePiece low;
  CodePiece high = {};
};

constexpr QuadPieces pieces_of(int bits, int quad) {
  if (bits == 8) return {{quad, 0, 8}};
  if (bits == 2) return {{quad / 4, quad % 4 * 2, 2}};
  // Six quads are whole, and the last two share what those leave over.
  if (bits == 3 && quad < 6) return {{quad / 2, quad % 2 * 3, 3}};
  if (bits == 3) return {{quad - 6, 6, 2}, {2, quad, 1}};
  const int more = bits - 4;
  return {{quad / 2, quad % 2 * 4, 4}, {4 + quad * more / 8, quad * more % 8, more}};
}

}  // namespace abyssal
