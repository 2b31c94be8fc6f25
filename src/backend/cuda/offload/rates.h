// Which of a prompt's experts are worth sending to the GPU.
#pragma once

#include <span>
#include <vector>

namespace abyssal::cuda {

// The seconds that one expert takes.
struct ExpertRates {
  double cpu_read = 0;  // However few its rows.
  double cpu_row = 0;   // For each of many.
  double copy = 0;
  double gpu_row = 0;

  // With fewer rows the CPU waits for the RAM, which a copy would keep just as busy.
  int least_rows() const;
};

// Of experts with so many rows each, the busiest, for as long as that lets the later of the CPU
// and the GPU finish sooner.
std::vector<int> choose_streamed(std::span<const int> rows, const ExpertRates& rates);
// All with at least so many, likewise the busiest first.
std::vector<int> choose_streamed(std::span<const int> rows, int least_rows);

}  // namespace abyssal::cuda
