#include "core/thread_pool.h"

#include <unistd.h>

#include <chrono>
#include <system_error>
#include <utility>

#include "core/error.h"
#include "core/numbers.h"

namespace abyssal {
namespace {

// Longer than the gap between two decode steps, so that workers sleep only when the engine is idle.
constexpr std::chrono::milliseconds kSpinTime{3};

// Polls for a few microseconds, and then offers the core to any thread that is waiting for it.
template <typename Condition>
bool poll(const Condition& ready) {
  for (int i = 0; i < 512; ++i) {
    if (ready()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` does nothing on a core without hardware threads.
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace

ThreadPool::~ThreadPool() {
  if (process_ != getpid()) {
    // Never started, or they exist only in the parent process and can be neither joined nor
    // detached.
    [[maybe_unused]] const auto* abandoned = threads_.release();
    return;
  }
  stopping_ = true;
  wake();
  for (std::thread& thread : *threads_) thread.join();
}

void ThreadPool::wake() {
  ++wake_calls_;
  wake_calls_.notify_all();
}

void ThreadPool::start_threads() {
  if (!threads_) {
    threads_ = std::make_unique<std::vector<std::thread>>();
    process_ = getpid();
  }
  try {
    for (auto worker = static_cast<int>(threads_->size()) + 1; worker < size_; ++worker) {
      threads_->emplace_back([this, worker] { serve(worker); });
    }
  } catch (const std::system_error& error) {
    fail("cannot start ", size_, " threads: ", error.what());
  }
}

void ThreadPool::run_recorded(const Loop& loop) {
  using Clock = std::chrono::steady_clock;
  auto start = Clock::now();  // With no gaps, which would pass for serial time.
  std::vector<double>& seconds = regions_->emplace_back(loop.tasks);
  for (int task = 0; task < loop.tasks; ++task) {
    loop.call(loop.body, task, 0);
    const auto end = Clock::now();
    seconds[task] = std::chrono::duration<double>(end - std::exchange(start, end)).count();
  }
}

void ThreadPool::share(const Loop& loop) {
  if (regions_ != nullptr) return run_recorded(loop);
  start_threads();
  loop_ = loop;
  const auto crews = static_cast<int>(crews_.size());
  for (int index = 0; Crew & crew : crews_) {
    const int dealt = ceil_div(loop.tasks - std::min(index++, loop.tasks), crews);
    crew.unfinished = dealt;
    crew.unclaimed = dealt;
  }
  // A sleeper counts itself and then looks for a loop, so one of us sees what the other wrote.
  ++loops_;
  if (sleepers_ > 0) wake();
  take_tasks(0);
  for (const Crew& crew : crews_) {
    while (!poll([&] { return crew.unfinished == 0; })) {
    }
  }
  if (failed_.exchange(false)) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks(int worker) {
  const auto crews = static_cast<int>(crews_.size());
  for (int turn = 0; turn < crews; ++turn) {
    const int index = (worker + turn) % crews;
    Crew& crew = crews_[index];
    if (crew.unclaimed <= 0) continue;
    int finished = 0;
    for (int left = crew.unclaimed--; left > 0; left = crew.unclaimed--, ++finished) {
      const int task = index + (ceil_div(loop_.tasks - index, crews) - left) * crews;
      try {
        if (!failed_) loop_.call(loop_.body, task, worker);
      } catch (...) {
        if (!failed_.exchange(true)) failure_ = std::current_exception();
      }
    }
    if (finished > 0) crew.unfinished -= finished;
  }
}

void ThreadPool::serve(int worker) {
  using Clock = std::chrono::steady_clock;
  uint32_t seen = 0;
  const auto needed = [&] { return loops_ != seen || stopping_; };
  while (!stopping_) {
    seen = loops_;
    take_tasks(worker);
    for (auto deadline = Clock::now() + kSpinTime; !poll(needed);) {
      if (Clock::now() < deadline) continue;
      const uint32_t calls = wake_calls_;
      ++sleepers_;
      // Not until needed(): the loop that wakes us may be over by then, and the next is close
      // behind.
      if (!needed()) wake_calls_.wait(calls);
      --sleepers_;
      deadline = Clock::now() + kSpinTime;
    }
  }
}

}  // namespace abyssal
