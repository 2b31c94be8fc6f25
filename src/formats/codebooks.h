// The constants of GGUF's non-linear types, as ggml and ik_llama.cpp define them.
#pragma once

#include <cstdint>

namespace abyssal {

// clang-format off
constexpr int8_t kFp4Levels[] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};  // 2 E2M1.
constexpr int8_t kIq2Levels[] = {-31, -13, 1, 17};
constexpr int8_t kIq3Levels[] = {-63, -40, -23, -10, 1, 13, 28, 47};
constexpr int8_t kIq4Levels[] = {
    -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
constexpr int8_t kIq5Levels[] = {
    -126, -114, -103, -92, -83, -74, -65, -57, -50, -43, -36, -30, -24, -18, -12,  -6,
      -1,    5,   11,  17,  23,  29,  36,  43,  51,  59,  68,  77,  87,  97, 109, 121};
constexpr int8_t kIq6Levels[] = {
    -127, -121, -115, -109, -104, -98, -93, -88, -84, -79, -74, -70, -66, -62, -58, -54,
     -51,  -47,  -44,  -40,  -37, -34, -31, -28, -25, -22, -19, -16, -13, -11,  -8,  -5,
      -2,    0,    3,    6,    9,  12,  14,  17,  20,  23,  27,  30,  33,  36,  40,  44,
      47,   51,   55,   59,   63,  68,  72,  77,  82,  87,  92,  98, 103, 109, 115, 121};

// For a grid's codes, without and then with the sign. IQ1's is the sign of an eighth that is added.
constexpr int8_t kIq1GridLevels[] = {-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0};
constexpr int8_t kIq2GridLevels[] = {8, 25, 43, 0, 0, 0, 0, 0, -8, -25, -43, 0, 0, 0, 0, 0};
constexpr int8_t kIq3XxsLevels[] = {
    4, 12, 20, 28, 36, 44, 52, 62, -4, -12, -20, -28, -36, -44, -52, -62};
constexpr int8_t kIq3SLevels[] = {1, 3, 5, 7, 9, 11, 13, 15, -1, -3, -5, -7, -9, -11, -13, -15};
// clang-format on

// An entry is a word of q4's layout: four codes in the low nibbles and, if it has eight, the others
// in the high ones. Byte permutes read the same codes from two planes, [plane][entry]: an entry's
// first two bytes and its last two, with the second of each moved into the gaps of the first.
template <int kSize>
struct alignas(64) Grid {
  uint32_t entries[kSize];
  uint8_t planes[2 * kSize];
};

extern const Grid<2048> kIq1Grid;
extern const Grid<256> kIq2XxsGrid;
extern const Grid<512> kIq2XsGrid;
extern const Grid<1024> kIq2SGrid;
extern const Grid<256> kIq3XxsGrid;
extern const Grid<512> kIq3SGrid;

}  // namespace abyssal
