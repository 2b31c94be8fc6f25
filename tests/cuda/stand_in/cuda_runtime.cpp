// Work runs as late as it may: only when the host, or a stream that the host waits for, waits for
// it. So a missing wait reads old data, and a buffer that is reused too soon gives new data. Only
// the default stream runs at once, so that PyTorch's CPU tensors can pass for a GPU's.
#include "cuda_runtime.h"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <set>

using stand_in::card;
using stand_in::counts;
using stand_in::fault;
using Kind = stand_in::Entry::Kind;

namespace {

using Clock = std::map<const void*, size_t>;  // As Entry::after.

void advance(Clock& clock, const Clock& other) {
  for (const auto& [stream, steps] : other) clock[stream] = std::max(clock[stream], steps);
}

// What one stream was given, outside of graphs or within one.
struct Queue {
  std::deque<std::function<void()>> steps;
  size_t done = 0;
  size_t awaited = 0;  // How many steps another queue waits for.
  CUgraph_st* graph = nullptr;
  Clock clock;  // Of its next step. Graphs have none.

  void run_until(size_t end) {
    while (done < end) {
      std::function<void()>& step = steps[done++];
      step();
      if (graph == nullptr) step = nullptr;
    }
  }
  void run_all() { run_until(steps.size()); }
};

using Queues = std::vector<std::shared_ptr<Queue>>;

struct Allocation {
  size_t bytes;
  bool pinned;
};

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): CUDA's names.

struct CUgraph_st {
  Queues queues;  // The first is that of the stream on which the capture began.
};

struct CUgraphExec_st : CUgraph_st {};

struct CUstream_st {
  int device = 0;
  std::shared_ptr<Queue> own = std::make_shared<Queue>();
  std::shared_ptr<Queue> queue = own;  // Differs during a capture.
};

struct CUevent_st {
  std::shared_ptr<Queue> queue;
  size_t steps = 0;
  Clock clock;
  std::shared_ptr<std::chrono::steady_clock::time_point> time;
};

// NOLINTEND(readability-identifier-naming)

namespace {

struct State {
  std::recursive_mutex mutex;
  CUstream_st default_stream;
  std::set<CUstream_st*> streams = {&default_stream};
  std::map<const void*, Allocation> allocations;
  std::map<const void*, size_t> shared_allowed;
  int64_t used = 0;
  Clock host_clock;
};

// Never destroyed, since engines may be until the very end.
State& state() {
  static auto* const the_state = new State;
  return *the_state;
}

thread_local int current_device = 0;
thread_local bool capturing = false;

// Holds the lock for the rest of the caller's expression or scope.
std::unique_lock<std::recursive_mutex> lock() { return std::unique_lock(state().mutex); }

CUstream_st& stream_of(cudaStream_t stream) {
  return stream != nullptr ? *stream : state().default_stream;
}

cudaError_t add_step(cudaStream_t stream, std::function<void()> step, std::optional<Kind> kind = {},
                     const void* from = nullptr, size_t bytes = 0) {
  const auto held = lock();
  Queue& queue = *stream_of(stream).queue;
  if (stand_in::record && queue.graph == nullptr) {
    advance(queue.clock, state().host_clock);
    if (kind) {
      stand_in::record->push_back({*kind, static_cast<const std::byte*>(from),
                                   static_cast<int64_t>(bytes), &queue, queue.steps.size(),
                                   queue.clock});
    }
    queue.clock[&queue] = queue.steps.size() + 1;
  }
  queue.steps.push_back(std::move(step));
  if (stream == nullptr) state().default_stream.own->run_all();
  return cudaSuccess;
}

void forbid_capture() {
  if (capturing) fault("a call that allocates or waits was made during a capture");
}

// Null for ordinary host memory.
const Allocation* allocation_of(const void* pointer) {
  const auto after = state().allocations.upper_bound(pointer);
  if (after == state().allocations.begin()) return nullptr;
  const auto& [start, allocation] = *std::prev(after);
  return pointer < static_cast<const char*>(start) + allocation.bytes ? &allocation : nullptr;
}

cudaError_t allocate(void** memory, size_t bytes, bool pinned) {
  constexpr size_t kMostSpoilt = 4 << 20;
  const auto held = lock();
  forbid_capture();
  const auto counted = static_cast<int64_t>(pinned ? 0 : bytes);
  if (state().used + counted > card.memory || posix_memalign(memory, 256, bytes) != 0)
    return cudaErrorMemoryAllocation;
  std::memset(*memory, 0xFF, std::min(bytes, kMostSpoilt));
  state().allocations[*memory] = {bytes, pinned};
  state().used += counted;
  return cudaSuccess;
}

void release(void* memory) {
  const Allocation allocation = state().allocations.extract(memory).mapped();
  state().used -= static_cast<int64_t>(allocation.pinned ? 0 : allocation.bytes);
  std::free(memory);
}

}  // namespace

cudaError_t stand_in::enqueue(const cudaLaunchConfig_t& config, const void* kernel,
                              std::function<void()> body) {
  const auto held = lock();
  const auto& [blocks, threads, shared_bytes, stream, attributes, attribute_count] = config;
  const unsigned cluster = attribute_count > 0 ? attributes->val.clusterDim.x : 1;
  if (blocks.x == 0 || blocks.x > INT32_MAX || blocks.y - 1 >= 65535 || blocks.z - 1 >= 65535 ||
      threads.x - 1 >= 1024 || threads.x % 32 != 0 || blocks.x % cluster != 0 ||
      (cluster > 1 && card.capability < 90) ||
      shared_bytes > std::max<size_t>(48 << 10, state().shared_allowed[kernel]) ||
      (stream != nullptr && stream->device != current_device)) {
    return cudaErrorInvalidValue;
  }
  if (counts.launches++ == card.refused_launch) return cudaErrorMemoryAllocation;
  counts.kernels.insert(kernel);
  counts.cluster_launches += cluster > 1 ? 1 : 0;
  Launch launch{blocks, threads, shared_bytes, static_cast<int>(cluster), std::move(body)};
  return add_step(
      stream, [launch = std::move(launch)] { run(launch); }, Kind::kKernel);
}

const char* cudaGetErrorString(cudaError_t error) {
  return error == cudaErrorMemoryAllocation ? "out of memory" : "invalid argument";
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = card.count;
  return card.count > 0 ? cudaSuccess : cudaErrorNoDevice;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  const auto held = lock();
  counts.devices_started |= 1 << device;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  const size_t shared = card.shared_per_block;
  *properties = {"stand-in", card.capability / 10, card.capability % 10, card.processors,
                 shared,     shared + 1024};
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  attributes->ptxVersion = card.capability;
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, int /*attribute*/, int value) {
  if (value > card.shared_per_block) return cudaErrorInvalidValue;
  const auto held = lock();
  state().shared_allowed[kernel] = value;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const auto held = lock();
  *total = card.memory;
  *free = card.memory - state().used;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, size_t bytes) { return allocate(memory, bytes, false); }

cudaError_t cudaMallocAsync(void** memory, size_t bytes, cudaStream_t /*stream*/) {
  return allocate(memory, bytes, false);
}

cudaError_t cudaHostAlloc(void** memory, size_t bytes, int /*flags*/) {
  return allocate(memory, bytes, true);
}

cudaError_t cudaHostRegister(void* memory, size_t bytes, unsigned /*flags*/) {
  const auto held = lock();
  forbid_capture();
  const auto next = state().allocations.lower_bound(memory);
  const bool overlaps =
      allocation_of(memory) != nullptr ||
      (next != state().allocations.end() && next->first < static_cast<char*>(memory) + bytes);
  if (!card.pins_in_place || overlaps) return cudaErrorInvalidValue;
  state().allocations[memory] = {bytes, true};
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  const auto held = lock();
  return state().allocations.erase(memory) == 1 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaFree(void* memory) {
  const auto held = lock();
  forbid_capture();
  for (CUstream_st* stream : state().streams) stream->own->run_all();
  release(memory);
  return cudaSuccess;
}

cudaError_t cudaFreeAsync(void* memory, cudaStream_t stream) {
  return add_step(stream, [memory] { release(memory); });
}

cudaError_t cudaFreeHost(void* memory) { return cudaFree(memory); }

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, int /*kind*/,
                            cudaStream_t stream) {
  const auto held = lock();
  // A driver may read an ordinary source at once, but promises no such thing.
  if (allocation_of(from) == nullptr) forbid_capture();
  if (bytes > 0 && allocation_of(from) != allocation_of(static_cast<const char*>(from) + bytes - 1))
    return cudaErrorInvalidValue;
  add_step(
      stream, [=] { std::memcpy(to, from, bytes); }, Kind::kCopy, from, bytes);
  if (card.copies_at_once && !capturing) stream_of(stream).own->run_all();
  if (allocation_of(to) != nullptr) return cudaSuccess;
  counts.bytes_to_host += static_cast<int64_t>(bytes);
  return cudaStreamSynchronize(stream);
}

cudaError_t cudaMemsetAsync(void* memory, int value, size_t bytes, cudaStream_t stream) {
  return add_step(stream, [=] { std::memset(memory, value, bytes); });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int /*flags*/) {
  const auto held = lock();
  *stream = *state().streams.insert(new CUstream_st{current_device}).first;
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto held = lock();
  stream->own->run_all();
  state().streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto held = lock();
  forbid_capture();
  stream_of(stream).own->run_all();
  advance(state().host_clock, stream_of(stream).own->clock);
  return cudaSuccess;
}

// Asking is what makes the work happen, so the first answer is no.
cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto held = lock();
  const Queue& queue = *stream_of(stream).own;
  const bool was_done = queue.done == queue.steps.size();
  cudaStreamSynchronize(stream);
  return was_done ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int /*flags*/) {
  const auto held = lock();
  std::shared_ptr<Queue>& queue = stream_of(stream).queue;
  CUgraph_st* graph = event->queue->graph;
  if (graph != nullptr && queue->graph == nullptr) {  // The stream joins the capture.
    queue = graph->queues.emplace_back(std::make_shared<Queue>());
    queue->graph = graph;
  }
  if (queue->graph != graph) fault("a captured stream waits for work outside its graph");
  advance(queue->clock, event->clock);
  event->queue->awaited = std::max(event->queue->awaited, event->steps);
  return add_step(stream, [other = std::weak_ptr(event->queue), steps = event->steps] {
    if (const std::shared_ptr<Queue> alive = other.lock()) alive->run_until(steps);
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, void (*function)(void*), void* argument) {
  return add_step(
      stream, [=] { function(argument); }, Kind::kCall);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto held = lock();
  event->time = std::make_shared<std::chrono::steady_clock::time_point>();
  add_step(stream, [time = event->time] { *time = std::chrono::steady_clock::now(); });
  event->queue = stream_of(stream).queue;
  event->steps = event->queue->steps.size();
  event->clock = event->queue->clock;
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto held = lock();
  forbid_capture();
  event->queue->run_until(event->steps);
  advance(state().host_clock, event->clock);
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, int /*mode*/) {
  const auto held = lock();
  capturing = true;
  counts.captures += 1;
  stream->queue = std::make_shared<Queue>();
  stream->queue->graph = new CUgraph_st{{stream->queue}};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto held = lock();
  capturing = false;
  *graph = stream->queue->graph;
  for (const auto& queue : (*graph)->queues) {
    if (queue != stream->queue && queue->awaited < queue->steps.size())
      fault("a capture ended with work on another stream that nothing waits for");
  }
  for (CUstream_st* each : state().streams) {
    if (each->queue->graph == *graph) each->queue = each->own;
  }
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          int /*flags*/) {
  if (!card.has_room_for_graphs) return cudaErrorMemoryAllocation;
  *executable = new CUgraphExec_st{*graph};
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const auto held = lock();
  counts.replays += 1;
  return add_step(stream, [queues = executable->queues] {
    for (const auto& queue : queues) queue->done = 0;
    queues[0]->run_all();
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete executable;
  return cudaSuccess;
}
