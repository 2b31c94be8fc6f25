#include "core/thread_pool.h"

#include <latch>

#include "core/error.h"
#include "support.h"

namespace abyssal {
namespace {

TEST(ThreadPool, RunsEachTaskOnceOnAWorkerOfItsOwn) {
  ThreadPool pool(5);
  std::vector<std::atomic<bool>> busy(5);
  for (int round = 0; round < 3000; ++round) {
    std::vector<int> runs(round % 23);
    pool.run(round % 23, [&](int task, int worker) {
      EXPECT_FALSE(busy.at(worker).exchange(true));
      ++runs.at(task);
      busy[worker] = false;
    });
    ASSERT_EQ(runs, std::vector(round % 23, 1));
  }
}

TEST(ThreadPool, SleepingWorkersWake) {
  ThreadPool pool(4);
  for (int round = 0; round < 3; ++round) {
    std::latch everyone(4);
    std::vector<int> tasks_taken(4);
    pool.run(4, [&](int, int worker) {
      ++tasks_taken[worker];
      everyone.arrive_and_wait();
    });
    EXPECT_EQ(tasks_taken, std::vector(4, 1));
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
}

TEST(ThreadPool, AFailureReachesTheCallerAndSpoilsNothing) {
  ThreadPool pool(3);
  EXPECT_TRUE(fails_with(
      "task 7", [&] { pool.run(50, [](int task, int) { require(task != 7, "task ", task); }); }));
  std::atomic<int> runs = 0;
  pool.run(50, [&](int, int) { ++runs; });
  EXPECT_EQ(runs, 50);
}

}  // namespace
}  // namespace abyssal
