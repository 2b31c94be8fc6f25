#include "tools/work.h"

#include <algorithm>
#include <numeric>

#include "backend/cpu/attention.h"

namespace abyssal {

Arithmetic arithmetic_of(WeightFormat format) {
  if (format == WeightFormat::kFp8 || format == WeightFormat::kBf16) return Arithmetic::kBf16;
  if (!is_integer(format)) return Arithmetic::kF32;
  return traits(format).largest_level() <= 32 ? Arithmetic::kNarrowCodes : Arithmetic::kWideCodes;
}

Arithmetic arithmetic_of(CacheFormat format, std::initializer_list<int> widths) {
  return cpu::suits_integers(format, widths) ? Arithmetic::kAttention : Arithmetic::kF32;
}

Arithmetic arithmetic_of(const RecordSpec& spec) {
  return cpu::suits_integers(spec) ? Arithmetic::kAttention : Arithmetic::kF32;
}

double peak_of(Arithmetic arithmetic, const Ceilings& ceilings) {
  switch (arithmetic) {
    case Arithmetic::kBf16:
      return ceilings.bf16_multiply_adds_per_second;
    case Arithmetic::kAttention:
      return ceilings.attention_multiply_adds_per_second;
    case Arithmetic::kNarrowCodes:
      return ceilings.int8_multiply_adds_per_second;
    case Arithmetic::kWideCodes:  // They are scaled too, but need products of whole bytes.
      return std::min(ceilings.int8_multiply_adds_per_second, ceilings.q8_multiply_adds_per_second);
    default:
      return ceilings.f32_multiply_adds_per_second;
  }
}

void Work::add_product(const Matrix& weights, int64_t rows, Arithmetic arithmetic) {
  const MatrixLayout& layout = weights.layout();
  bytes += layout.bytes();
  add(arithmetic, rows * layout.heads * layout.rows * layout.columns);
}

int64_t Work::multiply_adds() const {
  return std::reduce(by_arithmetic.begin(), by_arithmetic.end());
}

double Work::least_seconds(const Ceilings& ceilings) const {
  double seconds = 0;
  for (size_t i = 0; i < by_arithmetic.size(); ++i) {
    if (by_arithmetic[i] > 0)
      seconds +=
          static_cast<double>(by_arithmetic[i]) / peak_of(static_cast<Arithmetic>(i), ceilings);
  }
  return std::max(seconds, static_cast<double>(bytes) / ceilings.read_bytes_per_second);
}

}  // namespace abyssal
