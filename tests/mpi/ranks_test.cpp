// Every rank of an MPI job runs these together.
#include <numeric>
#include <thread>

#include "core/random.h"
#include "parallel/process_group.h"
#include "tiny_engine.h"

namespace abyssal {
namespace {

std::shared_ptr<Ranks> ranks;

ProcessGroup& group() { return static_cast<ProcessGroup&>(*ranks); }
int own_rank() { return ranks->seat().rank; }

std::vector<float> terms_of(int rank, int count) {
  std::vector<float> terms(count);
  fill_random(rank, 1.0F / static_cast<float>(rank + 3), terms.data(), count);
  return terms;
}

TEST(ThreeRanks, SumsAreInTheOrderOfRanksAtEverySize) {
  ThreadPool pool(2);
  const std::unique_ptr<Communicator> communicator = group().host_communicator(pool);
  for (const int count : {1, 1000, 16384, 16385, (1 << 20) + 7}) {
    std::vector<float> expected = terms_of(0, count);
    for (const int rank : {1, 2})
      std::ranges::transform(expected, terms_of(rank, count), expected.begin(), std::plus());
    std::vector<float> values = terms_of(own_rank(), count);
    communicator->all_reduce(Tensor::contiguous(values.data(), 1, count));
    EXPECT_TRUE(values == expected) << count;
  }
}

TEST(ThreeRanks, MessagesOfAnyLengthArrive) {
  for (const int size : {0, 254, 255, 256, 100000}) {
    std::vector<int32_t> expected(size);
    std::iota(expected.begin(), expected.end(), size);
    std::vector<int32_t> message = own_rank() == 0 ? expected : std::vector<int32_t>(3);
    group().broadcast(message);
    EXPECT_TRUE(message == expected) << size;
  }
  EXPECT_EQ(group().exchange(std::string(own_rank(), 'x')),
            (std::vector<std::string>{"", "x", "xx"}));
}

// With sparse attention, drafts, a shared prefix, and too few pages for all at once.
TEST(ThreeRanks, ServeAsOneDoes) {
  const TinyCheckpoint model;
  const std::vector<Token> prefix = random_tokens(70, 1);
  const std::vector<Request> requests = {request_for(joined(prefix, random_tokens(54, 2)), 12, 1),
                                         request_for(joined(prefix, random_tokens(50, 3)), 12, 2),
                                         request_for(random_tokens(60, 4), 9, 3)};
  for (const char* split : {"width", "expert"}) {
    Options options = serving(4, 48);
    options.ranks = ranks;
    options.expert_split = split;
    if (own_rank() > 0) {
      follow(model.path(), options);
      continue;
    }
    Engine engine = model.load(options);
    EXPECT_THROW(model.load(options), Error);
    const std::vector<Completion> actual = engine.generate(requests);
    const std::vector<Completion> expected = model.load(serving(4, 48)).generate(requests);
    for (size_t i = 0; i < requests.size(); ++i) EXPECT_TRUE(agree(expected[i], actual[i], 1e-4));
    EXPECT_EQ(actual[1].cached_tokens, 64);
    EXPECT_GT(engine.occupancy().preemptions, 0);
  }
}

// Its heartbeat goes on, but it never joins the sum. Before that, a wait that advances is let be.
TEST(Laggard, IsNamed) {
  const auto end = std::chrono::steady_clock::now() + std::chrono::seconds(4);
  group().await([&] {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
    return std::chrono::steady_clock::now() < end ? ProcessGroup::Poll::kAdvanced
                                                  : ProcessGroup::Poll::kDone;
  });
  while (own_rank() == 1 && !ranks->failure()) std::this_thread::sleep_for(std::chrono::seconds(1));
  ThreadPool pool(1);
  float value = 0;
  try {
    group().host_communicator(pool)->all_reduce(Tensor::contiguous(&value, 1, 1));
    FAIL();
  } catch (const Error& error) {
    const std::string message = error.what();
    ASSERT_TRUE(message.starts_with("rank 1 on ") && message.ends_with("held up a step for 2 s"));
    std::cout << "rank " << own_rank() << " was told\n" << std::flush;
  }
}

}  // namespace
}  // namespace abyssal

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  abyssal::ranks = abyssal::join_mpi(GTEST_FLAG_GET(filter).starts_with("Laggard") ? 2 : 600);
  const int status = RUN_ALL_TESTS();
  abyssal::ranks->leave("");
  return status;
}
