// A GPU on one host thread, with a fiber for each of its threads.
//
// A warp runs as far ahead as barriers let it, and warps take turns in changing orders, so a
// missing barrier gives a wrong result. A misuse that hardware might forgive ends the process with
// a message.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <vector>

struct dim3 {  // NOLINT(readability-identifier-naming): CUDA's name.
  constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
  unsigned x, y, z;
};

namespace stand_in {

// Tests may change it while no device is open.
struct Card {
  int count = 2;
  int capability = 90;
  int processors = 6;
  int shared_per_block = 227 << 10;
  int64_t memory = int64_t{24} << 30;
  bool has_room_for_graphs = true;
  bool pins_in_place = true;
  bool copies_at_once = false;  // As early as they may, which shows a buffer that is still read.
  int64_t refused_launch = -1;  // By `counts.launches`, as if there were no room for its code.
};

struct Counts {
  int64_t launches = 0;  // By the host, so not those in a replayed graph.
  std::set<const void*> kernels;
  int64_t cluster_launches = 0;
  int64_t captures = 0;
  int64_t replays = 0;
  int64_t bytes_to_host = 0;
  int64_t bytes_fetched = 0;  // By asynchronous copies.
  int devices_started = 0;    // A bit for each.
};

// A kernel, a copy or a host function that was given to a stream, outside of graphs.
struct Entry {
  enum class Kind : uint8_t { kKernel, kCopy, kCall };

  // Whether no waits, of streams or of the host, put one of them before the other.
  bool may_overlap(const Entry& other) const { return !follows(other) && !other.follows(*this); }
  bool follows(const Entry& other) const {
    return after.contains(other.stream) && after.at(other.stream) > other.step;
  }

  Kind kind;
  const std::byte* from;  // These two are a copy's.
  int64_t bytes;
  const void* stream;
  size_t step;
  std::map<const void*, size_t> after;  // How many of each stream's steps are sure to be done.
};

extern Card card;
extern Counts counts;
extern std::optional<std::vector<Entry>> record;  // Kept if it is set.

struct Copy {
  void* to;
  const void* from;  // Null: zeros.
  int bytes;
  int group;
};

struct Thread {
  dim3 index;
  dim3 block_index;
  dim3 block_size;
  dim3 grid_size;
  std::byte* shared = nullptr;
  size_t shared_bytes = 0;
  std::vector<Copy> copies;  // Under way, oldest first.
  int groups = 0;            // Committed so far.
};

extern Thread* running;

struct Launch {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes;
  int cluster;
  std::function<void()> body;
};

void run(const Launch& launch);
[[noreturn]] void fault(const char* what);

void block_barrier();
void cluster_barrier();
std::byte* shared_memory_of(int rank);

// Waits for the warp's other lanes, which must come with the same `work`. That is then called once,
// with every lane's `operands`.
void with_warp(void (*work)(void* const* lanes), void* operands);

}  // namespace stand_in
