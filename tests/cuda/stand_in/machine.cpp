#include "machine.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <deque>

namespace stand_in {

Card card;
Counts counts;
std::optional<std::vector<Entry>> record;
Thread* running = nullptr;

namespace {

constexpr int kLanes = 32;
constexpr size_t kStackBytes = 256 << 10;

struct Fiber;

struct Barrier {
  int members = 0;  // That have not ended.
  std::vector<Fiber*> waiting;
  int passes = 0;
};

struct Warp {
  void (*work)(void* const*) = nullptr;
  std::array<void*, kLanes> operands{};
  std::array<Fiber*, kLanes> waiting{};
  int arrived = 0;
};

struct Block {
  std::vector<std::byte> shared;
  std::vector<Warp> warps;
  Barrier barrier;
};

struct Fiber : Thread {
  void* context[5] = {};
  Block* block = nullptr;
  int order = 0;  // In the cluster.
};

// swapcontext() makes a system call, so it only starts a fiber, and these switch between them.
[[gnu::noinline]] void jump(void** context) { __builtin_longjmp(context, 1); }

[[gnu::noinline]] void swap(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

// The cluster that is running.
struct Machine {
  std::deque<Fiber> fibers;
  std::vector<Block> blocks;
  Barrier cluster;
  std::vector<Fiber*> ready;  // The last runs next.
  const std::function<void()>* body = nullptr;
  void* host[5] = {};
  uint32_t dice = 1;

  static Fiber& current() { return static_cast<Fiber&>(*running); }

  void leave(void** from) {
    if (ready.empty()) return swap(from, host);
    running = ready.back();
    ready.pop_back();
    if (current().context != from) swap(from, current().context);
  }

  void wake(std::vector<Fiber*>& waiting) {
    dice = dice * 1664525 + 1013904223;
    std::ranges::sort(waiting, {}, &Fiber::order);
    if (dice >> 31 != 0) std::ranges::reverse(waiting);
    ready.insert(ready.end(), waiting.begin(), waiting.end());
    waiting.clear();
  }

  void open_if_full(Barrier& barrier) {
    if (barrier.waiting.empty() || std::ssize(barrier.waiting) < barrier.members) return;
    barrier.passes += 1;
    wake(barrier.waiting);
  }

  void wait_at(Barrier& barrier) {
    barrier.waiting.push_back(&current());
    open_if_full(barrier);
    leave(current().context);
  }
} machine;

void live() {
  Fiber& self = Machine::current();
  swap(self.context, machine.host);
  for (;;) {
    (*machine.body)();
    if (!self.copies.empty()) fault("a thread ended with copies under way");
    for (Barrier* barrier : {&self.block->barrier, &machine.cluster}) {
      barrier->members -= 1;
      machine.open_if_full(*barrier);
    }
    machine.leave(self.context);
  }
}

[[gnu::noinline]] void add_fiber() {
  running = &machine.fibers.emplace_back();
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack.ss_sp = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_STACK, -1, 0);
  // Staggered, or the tops of all stacks would share a few sets of the cache.
  start.uc_stack.ss_size = kStackBytes - machine.fibers.size() % 64 * 320;
  makecontext(&start, live, 0);
  if (__builtin_setjmp(machine.host) == 0) setcontext(&start);
}

void run_cluster(const Launch& launch, dim3 first) {
  const int threads = static_cast<int>(launch.threads.x);
  std::vector<Fiber*> all;
  all.reserve(static_cast<size_t>(launch.cluster) * threads);
  machine.cluster = {launch.cluster * threads, {}};
  for (int rank = 0; rank < launch.cluster; ++rank) {
    Block& block = machine.blocks[rank];
    std::ranges::fill(block.shared, std::byte{0xFF});  // NaN in every format.
    block.barrier.members = threads;
    for (int i = 0; i < threads; ++i) {
      Fiber& fiber = *all.emplace_back(&machine.fibers[all.size()]);
      fiber.index = dim3(i, 0, 0);
      fiber.block_index = dim3(first.x + rank, first.y, first.z);
      fiber.block_size = launch.threads;
      fiber.grid_size = launch.blocks;
      fiber.shared = block.shared.data();
      fiber.shared_bytes = launch.shared_bytes;
      fiber.block = &block;
      fiber.order = rank * threads + i;
    }
  }
  machine.wake(all);
  machine.leave(machine.host);
  if (machine.cluster.members > 0) fault("some threads wait for others that will never come");
}

}  // namespace

void run(const Launch& launch) {
  while (machine.fibers.size() < static_cast<size_t>(launch.cluster) * launch.threads.x)
    add_fiber();
  // Allocated to the byte, for AddressSanitizer.
  machine.blocks = std::vector<Block>(launch.cluster, {std::vector<std::byte>(launch.shared_bytes),
                                                       std::vector<Warp>(launch.threads.x / kLanes),
                                                       {}});
  machine.body = &launch.body;
  const unsigned across = launch.blocks.x / launch.cluster;
  const uint64_t clusters = uint64_t{across} * launch.blocks.y * launch.blocks.z;
  const bool backwards = machine.dice >> 30 == 0;
  for (uint64_t turn = 0; turn < clusters; ++turn) {
    const uint64_t i = backwards ? clusters - 1 - turn : turn;
    run_cluster(launch, dim3(i % across * launch.cluster, i / across % launch.blocks.y,
                             i / across / launch.blocks.y));
  }
}

void fault(const char* what) {
  std::fprintf(stderr, "GPU stand-in: %s\n", what);
  std::abort();
}

void block_barrier() { machine.wait_at(Machine::current().block->barrier); }
void cluster_barrier() { machine.wait_at(machine.cluster); }

std::byte* shared_memory_of(int rank) {
  if (rank < 0 || rank >= std::ssize(machine.blocks)) fault("the cluster has no such block");
  if (machine.cluster.passes == 0) fault("the other block may not have started");
  if (machine.blocks[rank].barrier.members == 0) fault("the other block has ended");
  return machine.blocks[rank].shared.data();
}

void with_warp(void (*work)(void* const* lanes), void* operands) {
  Fiber& self = Machine::current();
  Warp& warp = self.block->warps[self.index.x / kLanes];
  if (warp.arrived > 0 && warp.work != work) fault("a warp's lanes are at different instructions");
  warp.work = work;
  warp.operands[self.index.x % kLanes] = operands;
  if (warp.arrived < kLanes - 1) {
    warp.waiting[warp.arrived++] = &self;
    return machine.leave(self.context);
  }
  warp.arrived = 0;
  work(warp.operands.data());
  machine.ready.insert(machine.ready.end(), warp.waiting.begin(), warp.waiting.end() - 1);
}

}  // namespace stand_in
