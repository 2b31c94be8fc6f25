#include "core/system.h"

#include "support.h"

namespace abyssal {
namespace {

class Container : public testing::Test {
 protected:
  Container() { root.write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable: 8000 kB\n"); }

  TemporaryFolder root;
};

TEST_F(Container, WithoutLimitsTheMachineDecides) {
  root.write("proc/self/cgroup", "0::/\n");
  root.write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(available_memory(root.path()), 8000 * 1024);
}

TEST_F(Container, AnAncestorsLimitCountsAndPageCacheIsFree) {
  root.write("proc/self/cgroup", "0::/pod/job\n");
  root.write("sys/fs/cgroup/pod/job/memory.max", "max\n");
  root.write("sys/fs/cgroup/pod/memory.max", "5000\n");
  root.write("sys/fs/cgroup/pod/memory.current", "3000\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 1500\ninactive_file 1000\nactive_file 500\n");
  EXPECT_EQ(available_memory(root.path()), 3500);
}

TEST_F(Container, VersionOneLimits) {
  root.write("proc/self/cgroup", "5:cpu,cpuacct:/job\n4:memory:/job\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 1000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  EXPECT_EQ(available_memory(root.path()), 3000);
  EXPECT_EQ(available_cores(root.path()), 1);
}

TEST_F(Container, AnotherEnginesMappedWeightsAreNotFreeUnlessTheyAreShared) {
  root.write("proc/meminfo", "MemAvailable: 8000 kB\nMapped: 3500 kB\nShmem: 500 kB\n");
  EXPECT_EQ(available_memory(root.path()), 5000 * 1024);
  EXPECT_EQ(available_memory(root.path(), 2000L * 1024), 7000 * 1024);
  EXPECT_EQ(available_memory(root.path(), 9000L * 1024), 8000 * 1024);

  root.write("proc/self/cgroup", "4:memory:/\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "6000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  root.write("sys/fs/cgroup/memory/memory.stat", "total_active_file 2000\ntotal_mapped_file 700\n");
  EXPECT_EQ(available_memory(root.path()), 4300);

  root.write("proc/self/cgroup", "0::/\n");
  root.write("sys/fs/cgroup/memory.max", "5000\n");
  root.write("sys/fs/cgroup/memory.current", "3000\n");
  root.write("sys/fs/cgroup/memory.stat", "active_file 2000\nfile_mapped 1600\nshmem 100\n");
  EXPECT_EQ(available_memory(root.path()), 2500);
  EXPECT_EQ(available_memory(root.path(), 1500), 4000);
}

TEST_F(Container, CpuQuota) {
  root.write("proc/self/cgroup", "0::/\n");
  root.write("sys/fs/cgroup/cpu.max", "100000 100000\n");
  EXPECT_EQ(available_cores(root.path()), 1);
}

}  // namespace
}  // namespace abyssal
