#pragma once

#include <omp.h>

#include <atomic>
#include <exception>
#include <mutex>

namespace abyssal {

// Runs body(task, worker) for every task, in any order; `worker` is below `threads` and names whose
// scratch to use. Tasks are taken in order from one counter, so put the long ones first. The first
// exception ends the loop and reaches the caller.
template <typename Body>
void parallel_for(int threads, int tasks, const Body& body) {
  if (threads == 1 || tasks <= 1) {
    for (int task = 0; task < tasks; ++task) body(task, 0);
    return;
  }
  std::atomic<int> next = 0;
  std::exception_ptr failure;
  std::mutex failure_mutex;
#pragma omp parallel num_threads(threads)
  try {
    const int worker = omp_get_thread_num();
    for (int task = 0; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      body(task, worker);
    }
  } catch (...) {
    next = tasks;
    const std::lock_guard lock(failure_mutex);
    if (!failure) failure = std::current_exception();
  }
  if (failure) std::rethrow_exception(failure);
}

// Runs body(row) for cheap rows of `width` elements, in tasks big enough to repay a thread.
template <typename Body>
void parallel_rows(int threads, int rows, int width, const Body& body) {
  const int step = 1 + (1 << 14) / (width + 1);
  parallel_for(threads, (rows + step - 1) / step, [&](int task, int) {
    for (int row = task * step; row < rows && row < (task + 1) * step; ++row) body(row);
  });
}

}  // namespace abyssal
