#include "backend/cuda/offload/rates.h"

#include <algorithm>
#include <functional>

#include "backend/specs.h"

namespace abyssal::cuda {

int ExpertRates::least_rows() const {
  return static_cast<int>(std::clamp<double>(cpu_read / cpu_row, kMaxDecodeRows, 1 << 20)) + 1;
}

std::vector<int> choose_streamed(std::span<const int> rows, int least_rows) {
  std::vector<int> busy;
  for (int expert = 0; expert < std::ssize(rows); ++expert) {
    if (rows[expert] >= least_rows) busy.push_back(expert);
  }
  std::ranges::stable_sort(busy, std::greater(), [&](int expert) { return rows[expert]; });
  return busy;
}

std::vector<int> choose_streamed(std::span<const int> rows, const ExpertRates& rates) {
  double cpu = 0;
  for (const int count : rows)
    cpu += count > 0 ? std::max(rates.cpu_read, count * rates.cpu_row) : 0;
  std::vector<int> busy = choose_streamed(rows, rates.least_rows());
  double link = 0;
  double gpu = 0;  // It overlaps the link.
  size_t taken = 0;
  for (; taken < busy.size(); ++taken) {
    link += rates.copy;
    gpu += rows[busy[taken]] * rates.gpu_row;
    if (std::max(link, gpu) >= cpu) break;
    cpu -= rows[busy[taken]] * rates.cpu_row;
  }
  busy.resize(taken);
  return busy;
}

}  // namespace abyssal::cuda
