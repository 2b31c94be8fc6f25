#include "formats/quantize.h"

#include <gtest/gtest.h>

#include <cmath>
#include <random>

namespace abyssal {
namespace {

constexpr int kColumns = 1024;

// [columns][16 rows], as a panel is packed from.
std::vector<float> normal_panel(float deviation) {
  std::mt19937 generator(1);
  std::normal_distribution<float> normal(0, deviation);
  std::vector<float> values(size_t{kColumns} * kPanelRows);
  for (float& value : values) value = normal(generator);
  return values;
}

std::vector<float> round_trip(WeightFormat format, std::vector<float> values) {
  const MatrixLayout layout{format, 1, kPanelRows, kColumns};
  std::vector<float> scales(int64_t{layout.scales_per_row()} * kPanelRows);
  std::vector<std::byte> panel(layout.bytes());
  if (has_scales(format)) quantize_panel(layout, values.data(), scales.data());
  pack_panel(layout, values.data(), scales.data(), panel.data());
  std::vector<float> row(kColumns);
  for (int r = 0; r < kPanelRows; ++r) {
    PackedMatrix{layout, panel.data()}.unpack_row(0, r, row.data());
    for (int c = 0; c < kColumns; ++c) values[c * kPanelRows + r] = row[c];
  }
  return values;
}

// Q4_0's rule: the extreme of each block becomes -8.
std::vector<float> round_to_nearest_q4(std::vector<float> values) {
  for (int block = 0; block < kColumns / kBlockColumns * kPanelRows; ++block) {
    float* first = &values[block / kPanelRows * kBlockColumns * kPanelRows + block % kPanelRows];
    const auto at = [&](int64_t c) -> float& { return first[c * kPanelRows]; };
    float extreme = 0;
    for (int c = 0; c < kBlockColumns; ++c)
      extreme = std::abs(at(c)) > std::abs(extreme) ? at(c) : extreme;
    for (int c = 0; c < kBlockColumns; ++c)
      at(c) = std::min(std::round(at(c) / extreme * -8), 7.0F) * extreme / -8;
  }
  return values;
}

double relative_error(const std::vector<float>& exact, const std::vector<float>& rounded) {
  double error = 0;
  double size = 0;
  for (size_t i = 0; i < exact.size(); ++i) {
    error += std::pow(rounded[i] - exact[i], 2);
    size += std::pow(exact[i], 2);
  }
  return std::sqrt(error / size);
}

TEST(Quantize, EachFormatKeepsItsBits) {
  using enum WeightFormat;
  const std::vector<float> values = normal_panel(0.02F);
  for (const auto& [format, bound] : {std::pair{kF32, 0.0},
                                      {kF16, 0x1p-12},
                                      {kBf16, 0x1p-9},
                                      {kQ8, 0x1p-7},
                                      {kFp8, 0x1p-5},
                                      {kQ4, 0.09}}) {
    EXPECT_LE(relative_error(values, round_trip(format, values)), bound);
  }
}

TEST(Quantize, SearchedQ4BeatsPlainRounding) {
  const std::vector<float> values = normal_panel(0.02F);
  EXPECT_LT(relative_error(values, round_trip(WeightFormat::kQ4, values)),
            0.97 * relative_error(values, round_to_nearest_q4(values)));
}

TEST(Quantize, VanishingWeightsStayFinite) {
  for (const WeightFormat format : {WeightFormat::kQ4, WeightFormat::kQ8, WeightFormat::kFp8}) {
    for (const float size : {0.0F, 1e-40F, 1e-30F}) {
      const std::vector<float> rounded =
          round_trip(format, std::vector(size_t{kColumns} * kPanelRows, size));
      EXPECT_LE(max_magnitude(rounded), 2 * size);
    }
  }
}

}  // namespace
}  // namespace abyssal
