#include "core/numbers.h"

#include <gtest/gtest.h>

#include <cmath>

namespace abyssal {
namespace {

// By the format's definition.
float minifloat_value(int code, int mantissa_bits, int bias) {
  const int exponent = code >> mantissa_bits;
  const int mantissa = code % (1 << mantissa_bits) + (exponent > 0 ? 1 << mantissa_bits : 0);
  return std::ldexp(static_cast<float>(mantissa), std::max(exponent, 1) - bias - mantissa_bits);
}

template <typename Code>
void expect_exact_and_rounded_to_even(float (*widen)(Code), Code (*narrow)(float), int largest,
                                      int mantissa_bits, int bias) {
  constexpr int kSign = 1 << (8 * sizeof(Code) - 1);
  for (int code = 0; code <= largest; ++code) {
    const float value = minifloat_value(code, mantissa_bits, bias);
    ASSERT_EQ(widen(code), value);
    ASSERT_EQ(widen(code | kSign), -value);
    ASSERT_EQ(narrow(value), code);
    ASSERT_EQ(narrow(-value), code | kSign);
    if (code == largest) break;
    const auto middle = static_cast<float>((double{value} + widen(code + 1)) / 2);
    ASSERT_EQ(narrow(middle), code + code % 2);
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(narrow(std::nextafter(middle, INFINITY)), code + 1);
  }
}

TEST(Numbers, EveryFp8Code) { expect_exact_and_rounded_to_even(from_fp8, to_fp8, 0x7E, 3, 7); }
TEST(Numbers, EveryF16Code) { expect_exact_and_rounded_to_even(from_f16, to_f16, 0x7BFF, 10, 15); }
TEST(Numbers, EveryBf16Code) {
  expect_exact_and_rounded_to_even(from_bf16, to_bf16, 0x7F7F, 7, 127);
}

TEST(Numbers, OverflowAndNan) {
  EXPECT_EQ(from_fp8(to_fp8(1e9F)), 448);
  EXPECT_TRUE(std::isnan(from_fp8(0x7F)));
  EXPECT_TRUE(std::isnan(from_fp8(0xFF)));
  EXPECT_EQ(from_f16(to_f16(-1e9F)), -INFINITY);
  EXPECT_TRUE(std::isnan(from_f16(to_f16(NAN))));
  EXPECT_TRUE(std::isnan(from_bf16(to_bf16(float_of(0xFFFFFFFF)))));
  const float values[] = {1, NAN, -3};
  EXPECT_TRUE(std::isnan(max_magnitude(values)));
}

}  // namespace
}  // namespace abyssal
