#include "tiny_engine.h"

namespace abyssal {
namespace {

int64_t resident_bytes() {
  int64_t size = 0;
  int64_t resident = 0;
  std::ifstream("/proc/self/statm") >> size >> resident;
  return resident * sysconf(_SC_PAGESIZE);
}

// So no request waits for the disk, and a limit of 1.3 times the model is enough.
TEST(ResidentMemory, HoldsEveryExpertOnceFromTheLoadOn) {
  if (resident_bytes() == 0) GTEST_SKIP() << "this system has no /proc/self/statm";
  const TinyCheckpoint model(R"({"n_routed_experts": 256, "moe_intermediate_size": 128})");
  // The program's own code becomes resident on first use, and sanitizers make it large.
  TinyCheckpoint().load(serving(2, 64)).generate({request_for(random_tokens(100, 1), 5)});
  const int64_t before = resident_bytes();
  Engine engine = model.load(serving(2, 64));
  const auto weights = static_cast<double>(engine.info().memory.weights);
  EXPECT_GT(resident_bytes() - before, 0.9 * weights);
  engine.generate({request_for(random_tokens(100, 1), 5)});
  EXPECT_LT(resident_bytes() - before, 1.3 * weights);
}

}  // namespace
}  // namespace abyssal
