// Products at V3's sizes. The times include the rounding of the inputs.
#include "backend/cuda/gpu.h"
#include "bench.h"
#include "check/cases.h"
#include "core/error.h"
#include "core/stopwatch.h"
#include "formats/names.h"

namespace abyssal::bench {

void time_products(const Card& card) {
  using Size = std::pair<int, int>;
  const auto sizes =
      card.small ? std::vector<Size>{{40, 256}}
                 : std::vector<Size>{{2112, 7168}, {24576, 1536}, {7168, 16384}, {7168, 2048}};
  const std::vector<int> row_counts =
      card.small ? std::vector{1, 20} : std::vector{1, 16, 128, 4096};
  const int repeats = card.small ? 1 : 40;
  const auto backend = cuda::make_backend(0);
  backend->reserve({.rows = row_counts.back(), .input_width = 16384});
  for (const FormatTraits& each : kFormats) {
    using enum WeightFormat;
    const WeightFormat format = each.format;
    const bool at_every_size = format == kFp8 || format == kQ8 || format == kQ4;
    for (const auto& [outputs, columns] : std::span(sizes).last(at_every_size ? sizes.size() : 1)) {
      // They take turns, so that no cache holds them.
      const MatrixLayout layout{format, 1, outputs, columns,
                                each.is_integer() ? kMaxBlockGroup : kMaxScaleGroup};
      check::Operands make(*backend);
      std::vector<std::unique_ptr<Matrix>> matrices(card.small ? 1
                                                               : 1 + (128 << 20) / layout.bytes());
      for (auto& matrix : matrices) matrix = make.matrix(layout);
      for (const int rows : row_counts) {
        const Tensor x = make.random(rows, 1, columns);
        const Owned<float> out(*backend, rows, outputs);
        const auto run = [&] {
          for (int i = 0; i < repeats; ++i)
            backend->linear(x, *matrices[i % matrices.size()], out.view());
          backend->synchronize();
        };
        run();
        card.report(concat("linear ", name_of(format), ", ", rows, " x ", outputs, " x ", columns),
                    seconds_taken(run) / repeats,
                    static_cast<double>(layout.bytes()) + 4.0 * rows * (outputs + columns),
                    1.0 * rows * outputs * columns);
      }
    }
  }
}

}  // namespace abyssal::bench
