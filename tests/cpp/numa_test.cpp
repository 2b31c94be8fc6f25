#include "core/numa.h"

#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "core/memory.h"
#include "support.h"

namespace abyssal {
namespace {

// Of some memory, or of this thread.
std::pair<int, NodeSet> policy_of(const void* address = nullptr) {
  int mode = -1;
  NodeSet nodes;
  syscall(SYS_get_mempolicy, &mode, &nodes, nodes.size() + 1, address,
          address != nullptr ? MPOL_F_ADDR : 0);
  return {mode, nodes};
}

class Numa : public testing::Test {
 protected:
  NodeSet chosen(const char* with_memory, const std::vector<std::string>& processors) {
    root.write("sys/devices/system/node/has_memory", with_memory);
    for (size_t node = 0; node < processors.size(); ++node)
      root.write("sys/devices/system/node/node" + std::to_string(node) + "/cpulist",
                 processors[node]);
    return nodes_to_interleave(root.path());
  }

  TemporaryFolder root;
  const std::string ours = "0-1022\n";
  const std::string others = "1023\n";
};

TEST_F(Numa, OnlyNodesWithMemoryAndOurProcessorsTakeTurns) {
  EXPECT_EQ(nodes_to_interleave(root.path()), 0);
  EXPECT_EQ(chosen("0\n", {ours}), 0);
  EXPECT_EQ(chosen("0-1\n", {ours, ours}), 0b11);
  EXPECT_EQ(chosen("0-1\n", {ours, others}), 0);  // As for a pinned rank.
  EXPECT_EQ(chosen("0,2-4\n", {ours, ours, "1023,0-1022\n", "\n", ours}), 0b10101);
}

TEST_F(Numa, TheKernelTakesThePolicies) {
  if (policy_of().first != MPOL_DEFAULT) GTEST_SKIP() << "memory policies are forbidden or in use";
  const std::pair<int, NodeSet> interleaved(MPOL_INTERLEAVE, 1);
  const Mapping memory(1 << 20, Mapping::Pages::kSmall, Mapping::Readers::kOneEach);
  EXPECT_EQ(policy_of(memory.data()).first, MPOL_DEFAULT);
  interleave({memory.data(), 1 << 20}, 1);
  EXPECT_EQ(policy_of(memory.data() + 5000), interleaved);
  {
    const InterleavedReads reads(1);
    EXPECT_EQ(policy_of(), interleaved);
    EXPECT_EQ(chosen("0-1\n", {ours, ours}), 0);  // It would be the user's own.
  }
  EXPECT_EQ(policy_of().first, MPOL_DEFAULT);
}

}  // namespace
}  // namespace abyssal
