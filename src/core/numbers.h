// Scalar conversions between float and the narrow formats. Narrowing rounds to nearest even. They
// are written with selects and no branches, so that loops over them vectorise. Being constexpr lets
// GPU kernels call them.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

namespace abyssal {

constexpr float kFp8Max = 448;

template <typename T>
constexpr T ceil_div(T value, std::type_identity_t<T> divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
constexpr T round_up(T value, std::type_identity_t<T> multiple) {
  return ceil_div(value, multiple) * multiple;
}

// Element `index` of an array of T at any alignment.
template <typename T>
T load(const std::byte* array, int64_t index = 0) {
  T value;
  std::memcpy(&value, array + index * sizeof(T), sizeof(T));
  return value;
}

template <typename T>
void store(std::byte* array, int64_t index, T value) {
  std::memcpy(array + index * sizeof(T), &value, sizeof(T));
}

constexpr uint32_t bits_of(float value) { return std::bit_cast<uint32_t>(value); }
constexpr float float_of(uint32_t bits) { return std::bit_cast<float>(bits); }

// For |value| < 2^22. Adding 1.5 * 2^23 leaves the rounded integer in the mantissa.
constexpr int32_t round_to_int(float value) {
  return static_cast<int32_t>(bits_of(value + 0x1.8p23F) - bits_of(0x1.8p23F));
}

// Compares bit patterns, so that a NaN wins instead of vanishing.
inline float max_magnitude(std::span<const float> values) {
  uint32_t largest = 0;
  for (float value : values) largest = std::max(largest, bits_of(value) & 0x7FFFFFFFU);
  return float_of(largest);
}

constexpr float from_bf16(uint16_t code) { return float_of(uint32_t{code} << 16); }

constexpr uint16_t to_bf16(float value) {
  const uint32_t bits = bits_of(value);
  const bool nan = (bits & 0x7FFFFFFFU) > 0x7F800000U;
  return (nan ? bits | 0x400000U : bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
}

namespace detail {

// Between the magnitude of a float and that of a smaller binary format, subnormals included.
template <int kMantissa, int kBias>
struct Minifloat {
  static constexpr int kShift = 23 - kMantissa;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kSmallestNormal = kRebias + (1U << 23);
  // A float whose last mantissa bit weighs as much as the smallest subnormal.
  static constexpr uint32_t kSubnormalBase = kSmallestNormal + (uint32_t{kShift} << 23);

  static constexpr uint32_t widen(uint32_t code) {
    const uint32_t subnormal = bits_of(float_of(kSubnormalBase + code) - float_of(kSubnormalBase));
    return code < (1U << kMantissa) ? subnormal : (code << kShift) + kRebias;
  }

  static constexpr uint32_t narrow(uint32_t bits) {
    const uint32_t subnormal = bits_of(float_of(bits) + float_of(kSubnormalBase)) - kSubnormalBase;
    const uint32_t half = (1U << (kShift - 1)) - 1 + ((bits >> kShift) & 1);
    return bits < kSmallestNormal ? subnormal : (bits - kRebias + half) >> kShift;
  }
};

using Half = Minifloat<10, 15>;
using E4m3 = Minifloat<3, 7>;

}  // namespace detail

constexpr float from_f16(uint16_t code) {
  const uint32_t magnitude = code & 0x7FFFU;
  const uint32_t special = magnitude >= 0x7C00 ? 0x7F800000U : 0;
  return float_of(detail::Half::widen(magnitude) | special | (code & 0x8000U) << 16);
}

// Overflows to infinity.
constexpr uint16_t to_f16(float value) {
  const uint32_t magnitude = bits_of(value) & 0x7FFFFFFFU;
  const uint32_t nan = magnitude > 0x7F800000U ? 0x200 : 0;
  return std::min(detail::Half::narrow(magnitude), 0x7C00U) | nan | (bits_of(value) >> 31) << 15;
}

// E4M3: no infinity, and 0x7F and 0xFF are NaN.
constexpr float from_fp8(uint8_t code) {
  const uint32_t magnitude = code & 0x7FU;
  const uint32_t nan = magnitude == 0x7F ? 0x7FC00000U : 0;
  return float_of(detail::E4m3::widen(magnitude) | nan | (code & 0x80U) << 24);
}

// Saturates at 448 and never gives the NaN code: a block that holds a NaN has a NaN scale.
constexpr uint8_t to_fp8(float value) {
  const uint32_t magnitude = bits_of(value) & 0x7FFFFFFFU;
  return std::min(detail::E4m3::narrow(magnitude), 0x7EU) | (bits_of(value) >> 31) << 7;
}

// The factor that takes a block to its codes. A block too small to scale becomes zeros.
constexpr float inverse_scale(float scale) { return scale > 0x1p-120F ? 1 / scale : 0; }

}  // namespace abyssal
