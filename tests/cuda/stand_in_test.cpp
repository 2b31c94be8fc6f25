// The stand-in must expose the faults that it is there for.
#include <gtest/gtest.h>

#include "backend/cuda/kernels/threads.h"

namespace abyssal::cuda {
namespace {

class StandIn : public testing::Test {
 protected:
  // What `body` returns in each of 64 threads.
  template <typename Body>
  std::vector<int> results(const Body& body) {
    for_each_head(stream_, 1, 1, 64, 1024,
                  [=, out = words()](int, int) { out[thread()] = body(); });
    return download();
  }

  std::vector<int> download() {
    std::vector<int> all(64);
    stream_.copy(all.data(), words(), 256);
    return all;
  }

  int* words() const { return reinterpret_cast<int*>(memory_.get()); }

  Card device_{0};
  Stream stream_{device_};
  Memory memory_ = allocate_on(device_, 256);
};

TEST_F(StandIn, AMissingBarrierShows) {
  for (const bool barrier : {true, false}) {
    const std::vector<int> seen = results([=] {
      shared_array<int>()[thread()] = 7;
      if (barrier) __syncthreads();
      return shared_array<int>()[63 - thread()];
    });
    EXPECT_EQ(std::ranges::count(seen, 7), barrier ? 64 : 32);
  }
}

TEST_F(StandIn, ACopyLandsOnlyAtItsWait) {
  const std::vector<int> seen = results([from = words()] {
    int* own = shared_array<int>() + 2L * thread();
    for (int i = 0; i < 2; ++i) {
      ptx::copy_async<4>(own + i, from, false);
      ptx::commit_copies();
    }
    ptx::wait_for_copies<1>();
    const int landed = (own[0] == 0 ? 1 : 0) + (own[1] == 0 ? 2 : 0);
    ptx::wait_for_copies<0>();
    return landed;
  });
  EXPECT_EQ(seen, std::vector(64, 1));
}

TEST_F(StandIn, AGraphKeepsTheArgumentsOfItsCapture) {
  int value = 1;
  const auto graph = stream_.capture([&] {
    for_each_element(stream_, 1, 1, 64, [=, out = words()](int, int, int i) { out[i] = value; });
  });
  value = 2;
  EXPECT_NE(download()[0], 1);
  graph();
  EXPECT_EQ(download(), std::vector(64, value - 1));
}

TEST_F(StandIn, AStreamThatNobodyWaitsForHasNotRun) {
  const Stream side(device_);
  side.zero(words(), 256);
  EXPECT_NE(download()[0], 0);
  stream_.follow(side);
  EXPECT_EQ(download()[0], 0);
}

TEST_F(StandIn, MisusesEndTheProcess) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_DEATH(results([] { return lane() < 9 ? ptx::shuffle(1, 0) : 0; }), "never come");
  EXPECT_DEATH(stream_.capture([&] { stream_.synchronize(); }), "during a capture");
}

}  // namespace
}  // namespace abyssal::cuda
