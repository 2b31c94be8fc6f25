// What an operation must at least read and multiply, and how long the ceilings give it for that.
#pragma once

#include <array>
#include <string>

#include "abyssal/benchmark.h"
#include "backend/holdings.h"

namespace abyssal {

enum class Arithmetic : uint8_t { kF32, kBf16, kAttention, kNarrowCodes, kWideCodes, kCount };

Arithmetic arithmetic_of(WeightFormat format);
// Of attention with keys and values of these widths.
Arithmetic arithmetic_of(CacheFormat format, std::initializer_list<int> widths);
Arithmetic arithmetic_of(const RecordSpec& spec);
double peak_of(Arithmetic arithmetic, const Ceilings& ceilings);

struct Work {
  std::string name;
  int64_t bytes = 0;  // Of weights and records or, if it multiplies nothing, of its input.
  std::array<int64_t, static_cast<int>(Arithmetic::kCount)> by_arithmetic = {};

  void add(Arithmetic arithmetic, int64_t multiply_adds) {
    by_arithmetic[static_cast<int>(arithmetic)] += multiply_adds;
  }
  void add_product(const Matrix& weights, int64_t rows, Arithmetic arithmetic);
  void add_product(const Matrix& weights, int64_t rows) {
    add_product(weights, rows, arithmetic_of(weights.layout().format));
  }

  int64_t multiply_adds() const;
  double least_seconds(const Ceilings& ceilings) const;
};

}  // namespace abyssal
