#pragma once

#include <sys/types.h>

#include <algorithm>
#include <atomic>
#include <exception>
#include <memory>
#include <thread>
#include <vector>

namespace abyssal {

// Fork and join, with the caller as worker 0. A loop ends when its tasks are done, and not when
// every thread has passed a barrier, so a thread that the system has put aside holds up no other.
// One thread at a time may run loops, and a task may not run one on the same pool.
class ThreadPool {
 public:
  // The threads of one crew take tasks from one counter. More would queue up for its cache line.
  static constexpr int kCrewSize = 8;

  using Regions = std::vector<std::vector<double>>;  // For each loop, the seconds of its tasks.

  // They start with the first loop.
  explicit ThreadPool(int threads)
      : size_(threads), crews_((threads + kCrewSize - 1) / kCrewSize) {}
  ~ThreadPool();

  int size() const { return size_; }

  // Until it is given null, the caller runs all tasks itself, and adds to `regions` each loop that
  // it would have shared.
  void record(Regions* regions) { regions_ = regions; }

  // Runs body(task, worker) for every task; `worker` is below size() and names whose scratch to
  // use. Tasks start roughly in order, so put the long ones first. After an exception the rest are
  // skipped, and it reaches the caller.
  template <typename Body>
  void run(int tasks, const Body& body) {
    if (size_ == 1 || tasks <= 1) {
      for (int task = 0; task < tasks; ++task) body(task, 0);
      return;
    }
    share({tasks, &body, [](const void* erased, int task, int worker) {
             (*static_cast<const Body*>(erased))(task, worker);
           }});
  }

  // Runs body(row) for cheap rows of `width` elements, in tasks big enough to repay a thread.
  template <typename Body>
  void run_rows(int rows, int width, const Body& body) {
    const int step = 1 + (1 << 14) / (width + 1);
    run((rows + step - 1) / step, [&](int task, int) {
      for (int row = task * step, end = std::min(rows, row + step); row < end; ++row) body(row);
    });
  }

 private:
  struct Loop {
    int tasks = 0;
    const void* body = nullptr;
    void (*call)(const void* body, int task, int worker) = nullptr;
  };

  // Crew c of n is dealt tasks c, c + n, and so on. When those are gone, it helps the others.
  struct Crew {
    alignas(64) std::atomic<int> unclaimed = 0;  // Goes below zero as threads find nothing left.
    alignas(64) std::atomic<int> unfinished = 0;
  };

  void start_threads();
  void run_recorded(const Loop& loop);
  void share(const Loop& loop);
  void take_tasks(int worker);
  void serve(int worker);
  void wake();

  const int size_;
  std::vector<Crew> crews_;
  Regions* regions_ = nullptr;
  std::unique_ptr<std::vector<std::thread>> threads_;
  pid_t process_ = 0;  // That started them. In a forked child the caller does all the work.
  Loop loop_;          // Read only by a thread that holds an unfinished task.
  std::exception_ptr failure_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> stopping_ = false;
  std::atomic<int> sleepers_ = 0;
  std::atomic<uint32_t> wake_calls_ = 0;
  alignas(64) std::atomic<uint32_t> loops_ = 0;  // Idle threads watch this.
};

}  // namespace abyssal
