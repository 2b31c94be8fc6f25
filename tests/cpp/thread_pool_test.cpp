#include "core/thread_pool.h"

#include <latch>

#include "core/error.h"
#include "support.h"

namespace abyssal {
namespace {

TEST(ThreadPool, RunsEachTaskOnceOnAWorkerOfItsOwn) {
  for (const auto& [threads, rounds] : {std::pair(5, 3000), {2 * ThreadPool::kCrewSize + 3, 400}}) {
    ThreadPool pool(threads);
    std::vector<std::atomic<bool>> busy(threads);
    for (int round = 0; round < rounds; ++round) {
      std::vector<int> runs(round % 23);
      pool.run(round % 23, [&](int task, int worker) {
        EXPECT_FALSE(busy.at(worker).exchange(true));
        ++runs.at(task);
        busy[worker] = false;
      });
      ASSERT_EQ(runs, std::vector(round % 23, 1));
    }
  }
}

TEST(ThreadPool, ARecordingHasTheLoopsThatWouldBeShared) {
  ThreadPool pool(64);
  ThreadPool::Regions regions;
  pool.record(&regions);
  std::vector<int> order;
  for (const int tasks : {3, 1, 2}) pool.run(tasks, [&](int task, int) { order.push_back(task); });
  EXPECT_EQ(order, std::vector({0, 1, 2, 0, 0, 1}));
  ASSERT_EQ(regions.size(), 2);
  EXPECT_EQ(regions[0].size(), 3);
  EXPECT_EQ(regions[1].size(), 2);
}

TEST(ThreadPool, SleepingWorkersWake) {
  constexpr int kThreads = ThreadPool::kCrewSize + 3;
  ThreadPool pool(kThreads);
  for (int round = 0; round < 3; ++round) {
    std::latch everyone(kThreads);
    std::vector<int> tasks_taken(kThreads);
    pool.run(kThreads, [&](int, int worker) {
      ++tasks_taken[worker];
      everyone.arrive_and_wait();
    });
    EXPECT_EQ(tasks_taken, std::vector(kThreads, 1));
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
