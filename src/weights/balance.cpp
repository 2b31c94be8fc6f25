#include "weights/balance.h"

#include <cmath>
#include <functional>
#include <numeric>

#include "formats/packed_matrix.h"

namespace abyssal {
namespace {

// Up to 1024 rows of each matrix, which gives a column's size within a few percent.
constexpr int kRunRows = 16;
constexpr int kMostRuns = 64;
// Enlarging a column only shrinks its activation, but shrinking one could make an outlier of it.
constexpr double kLeastFactor = 0.25;
constexpr double kMostFactor = 16;

// Each column's share of its row's energy, summed over a run of rows.
std::vector<float> energy_shares(const TensorReader& reader, int first_row, int rows,
                                 size_t columns) {
  std::vector<float> values(rows * columns);
  std::vector<float> scales(has_scales(reader.encoding().format) ? values.size() : 0);
  ReadBuffer buffer;
  reader.read(buffer, first_row, rows, values.data(), scales.data());
  std::transform(scales.begin(), scales.end(), values.begin(), values.begin(), std::multiplies());

  std::vector<float> shares(columns);
  for (const float* row = values.data(); rows > 0; --rows, row += columns) {
    const float energy = std::inner_product(row, row + columns, row, 0.0F);
    if (!std::isnormal(energy)) continue;
    for (size_t c = 0; c < columns; ++c) shares[c] += row[c] * row[c] / energy;
  }
  return shares;
}

}  // namespace

std::vector<float> balancing_factors(const std::vector<Part>& matrices, WeightSource& source,
                                     ThreadPool& pool) {
  const size_t columns = matrices[0].columns;
  std::vector<double> energy(columns);
  for (const Part& part : matrices) {
    const std::unique_ptr<TensorReader> reader = source.open(part, Role::kAttention);
    const int runs = std::min(ceil_div(part.rows, kRunRows), kMostRuns);
    const int step = std::max(part.rows / runs, kRunRows);
    std::vector<std::vector<float>> shares(runs);
    pool.run(runs, [&](int run, int) {
      shares[run] =
          energy_shares(*reader, run * step, std::min(kRunRows, part.rows - run * step), columns);
    });
    for (const std::vector<float>& run : shares) {
      for (size_t c = 0; c < columns; ++c) energy[c] += double{run[c]} * step;
    }
  }

  const double mean = std::reduce(energy.begin(), energy.end()) / static_cast<double>(columns);
  std::vector<float> factors(columns, 1);
  for (size_t c = 0; c < columns; ++c) {
    if (energy[c] > 0)
      factors[c] =
          static_cast<float>(std::clamp(std::sqrt(mean / energy[c]), kLeastFactor, kMostFactor));
  }
  return factors;
}

}  // namespace abyssal
