// Every loop runs across the 16 rows of a panel, so that it vectorises as it stands.
#include "formats/quantize.h"

#include <array>
#include <cmath>

#include "core/vectorize.h"

namespace abyssal {
namespace {

using Lanes = std::array<float, kPanelRows>;

// The nearest of the codes from -most - 1 to most. Adding 1.5 * 2^23 rounds to a whole number, and
// leaves a positive float whose bits can be clamped as an integer, which is quicker.
ABYSSAL_INLINE float nearest_code(float value, int most) {
  constexpr float kRounder = 0x1.8p23F;
  constexpr auto kZero = std::bit_cast<int32_t>(kRounder);
  const auto rounded = std::bit_cast<int32_t>(value + kRounder);
  return std::bit_cast<float>(std::min(std::max(rounded, kZero - most - 1), kZero + most)) -
         kRounder;
}

// The value of largest magnitude in each row, with its sign.
ABYSSAL_INLINE Lanes extremes(const float* block, int columns) {
  Lanes extreme{};
  for (int c = 0; c < columns; ++c, block += kPanelRows) {
    for (int r = 0; r < kPanelRows; ++r) {
      extreme[r] = std::abs(block[r]) > std::abs(extreme[r]) ? block[r] : extreme[r];
    }
  }
  return extreme;
}

// Plain rounding maps a row's extreme to -8. This tries other landing points for it, fits a scale
// to the codes that each gives by least squares, and keeps the scale that leaves the least error.
// Large weights count for more in that error, because clipping them does the most harm.
ABYSSAL_INLINE Lanes search_q4_scales(const float* block, const Lanes& extreme) {
  constexpr std::array kLandings = {-8.0F, -8.2F, -8.4F, -8.6F, -8.8F, -7.8F,
                                    -7.6F, -7.4F, -7.2F, -7.0F, 7.0F,  7.3F};
  Lanes unit;  // Takes the extreme to one, so that the sums below can't overflow.
  for (int r = 0; r < kPanelRows; ++r)
    unit[r] = std::copysign(inverse_scale(std::abs(extreme[r])), extreme[r]);

  std::array<Lanes, kBlockColumns> x;
  Lanes typical{};
  for (int c = 0; c < kBlockColumns; ++c) {
    for (int r = 0; r < kPanelRows; ++r) {
      x[c][r] = block[c * kPanelRows + r] * unit[r];
      typical[r] += x[c][r] * x[c][r];
    }
  }
  for (float& value : typical) value = std::sqrt(value / kBlockColumns);

  Lanes best_scale{};
  Lanes best_fit{};
  for (const float landing : kLandings) {
    Lanes cross{};
    Lanes squares{};
    for (const Lanes& column : x) {
      for (int r = 0; r < kPanelRows; ++r) {
        const float code = nearest_code(column[r] * landing, 7);
        const float weighted = code * (typical[r] + std::abs(column[r]));
        cross[r] += weighted * column[r];
        squares[r] += weighted * code;
      }
    }
    for (int r = 0; r < kPanelRows; ++r) {
      const float scale = cross[r] / (squares[r] + 1e-30F);
      const float fit = scale * cross[r];  // The error is a constant less this.
      best_scale[r] = fit > best_fit[r] ? scale * extreme[r] : best_scale[r];
      best_fit[r] = fit > best_fit[r] ? fit : best_fit[r];
    }
  }
  return best_scale;
}

}  // namespace

ABYSSAL_VECTORIZED
void quantize_panel(const MatrixLayout& layout, float* __restrict values,
                    float* __restrict scales) {
  const WeightFormat format = layout.format;
  const int group = layout.columns_per_scale();
  for (int left = layout.padded_columns(); left > 0; left -= group, scales += kPanelRows) {
    const int columns = std::min(group, left);
    Lanes scale = extremes(values, columns);
    if (format == WeightFormat::kQ4) {
      scale = search_q4_scales(values, scale);
    } else {
      for (float& value : scale)
        value = std::abs(value) / (format == WeightFormat::kQ8 ? 127 : kFp8Max);
    }

    // Codes are chosen against the scale as it will be stored.
    Lanes inverse;
    for (int r = 0; r < kPanelRows; ++r) {
      scales[r] = is_integer(format) ? from_f16(to_f16(scale[r])) : scale[r];
      inverse[r] = std::copysign(inverse_scale(std::abs(scales[r])), scales[r]);
    }
    const int most = format == WeightFormat::kQ4 ? 7 : 127;
    for (int c = 0; c < columns; ++c, values += kPanelRows) {
      for (int r = 0; r < kPanelRows; ++r) values[r] *= inverse[r];
      if (!is_integer(format)) continue;
      for (int r = 0; r < kPanelRows; ++r) values[r] = nearest_code(values[r], most);
    }
  }
}

}  // namespace abyssal
