#include "backend/cuda/runtime.h"

#include "backend/cuda/gpu.h"
#include "backend/cuda/kernels/ceilings.h"
#include "core/error.h"
#include "core/numbers.h"

namespace abyssal::cuda {
namespace {

constexpr int kLeastCapability = 80;
constexpr int kClusterCapability = 90;
constexpr int kUnaskedSharedBytes = 48 << 10;

// It may be let go on any thread, and after the Card.
template <typename T, typename Destroy>
std::shared_ptr<T> held_on(const Card& device, T* thing, Destroy destroy) {
  return {thing, [ordinal = device.ordinal, destroy](T* held) {
            cudaSetDevice(ordinal);
            destroy(held);
          }};
}

std::shared_ptr<CUevent_st> make_event(const Card& device, unsigned flags) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, flags), "make an event");
  return held_on(device, event, cudaEventDestroy);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) fail("CUDA could not ", action, ": ", cudaGetErrorString(status));
}

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  require(status != cudaErrorInsufficientDriver, "device 'cuda' needs NVIDIA's driver for CUDA ",
          CUDART_VERSION / 1000, " or later, and this machine has none that is so new");
  require(status != cudaErrorNoDevice, "device 'cuda' needs an NVIDIA GPU, and none is visible");
  check(status, "list the GPUs");
  return count;
}

Card::Card(int ordinal) : ordinal(ordinal) {
  const int count = count_devices();
  require(ordinal < count, "there is no device 'cuda:", ordinal, "': the GPUs are 0 to ",
          count - 1);
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "describe the GPU");
  name = properties.name;
  capability = 10 * properties.major + properties.minor;
  processors = properties.multiProcessorCount;
  shared_per_block = static_cast<int>(properties.sharedMemPerBlockOptin);
  shared_per_processor = static_cast<int>(properties.sharedMemPerMultiprocessor);
  require(capability >= kLeastCapability, "the ", name, " is SM", capability,
          ", but the kernels need SM", kLeastCapability, " (Ampere) or later");

  select();
  cudaFuncAttributes code{};
  const cudaError_t status = cudaFuncGetAttributes(&code, any_kernel());
  require(status != cudaErrorNoKernelImageForDevice, "this build has no kernels for the ", name,
          ": build with CUDAARCHS=", capability);
  check(status, "load the kernels");
  has_clusters = code.ptxVersion >= kClusterCapability;
}

int64_t Card::free_bytes() const {
  select();
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "measure the GPU's memory");
  return static_cast<int64_t>(free);
}

void Card::select() const { check(cudaSetDevice(ordinal), "select the GPU"); }

Memory allocate_on(const Card& device, int64_t bytes) {
  if (bytes == 0) return {};
  device.select();
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    fail("the GPU has no room for another ", format_bytes(bytes),
         ": lower max_context, or use experts=cpu");
  }
  check(status, "allocate memory");
  return held_on(device, static_cast<std::byte*>(memory), cudaFree);
}

Memory allocate_pinned(const Card& device, int64_t bytes) {
  device.select();
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocDefault), "pin memory");
  return held_on(device, static_cast<std::byte*>(memory), cudaFreeHost);
}

// A file's pages can only be pinned for reading, which not every card can do.
Memory pin_in_place(const Card& device, std::span<const std::byte> pages) {
  device.select();
  auto* start = const_cast<std::byte*>(pages.data());
  for (const auto flags : {cudaHostRegisterDefault, cudaHostRegisterReadOnly}) {
    if (cudaHostRegister(start, pages.size(), flags) == cudaSuccess)
      return held_on(device, start, cudaHostUnregister);
  }
  return {};
}

void Mark::wait() const {
  if (event_) check(cudaEventSynchronize(event_.get()), "finish its work");
}

Stream::Stream(const Card& device) : device_(device) {
  device.select();
  check(cudaStreamCreateWithFlags(&handle_, cudaStreamNonBlocking), "make a stream");
  owned_ = held_on(device, handle_, cudaStreamDestroy);
  event_ = make_event(device_, cudaEventDisableTiming | cudaEventBlockingSync);
}

cudaLaunchConfig_t Stream::configure(const void* kernel, const Grid& grid,
                                     cudaLaunchAttribute& cluster) const {
  // Always the most, since the setting is the process's and another engine may need more.
  if (grid.shared_bytes > kUnaskedSharedBytes) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               device_.shared_per_block),
          "allow a kernel its shared memory");
  }
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  return {grid.blocks, dim3(grid.threads), static_cast<size_t>(grid.shared_bytes),
          handle_,     &cluster,           grid.cluster > 1 ? 1U : 0U};
}

void Stream::copy(void* to, const void* from, int64_t bytes) const {
  if (bytes == 0) return;
  device_.select();
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, handle_), "copy memory");
}

void Stream::zero(void* memory, int64_t bytes) const {
  if (bytes == 0) return;
  device_.select();
  check(cudaMemsetAsync(memory, 0, bytes, handle_), "clear memory");
}

void Stream::call(void (*function)(void*), void* argument) const {
  device_.select();
  check(cudaLaunchHostFunc(handle_, function, argument), "queue work for the CPU");
}

Memory Stream::allocate(int64_t bytes) const {
  device_.select();
  void* memory = nullptr;
  check(cudaMallocAsync(&memory, bytes, handle_), "allocate memory");
  const auto free = [stream = handle_](void* block) { cudaFreeAsync(block, stream); };
  return held_on(device_, static_cast<std::byte*>(memory), free);
}

void Stream::follow(const Stream& other) const {
  device_.select();
  check(cudaEventRecord(event_.get(), other.handle_), "record an event");
  check(cudaStreamWaitEvent(handle_, event_.get(), 0), "wait for an event");
}

void Stream::follow(const Mark& mark) const {
  device_.select();
  if (mark.event_) check(cudaStreamWaitEvent(handle_, mark.event_.get(), 0), "wait for an event");
}

Mark Stream::mark() const {
  device_.select();
  Mark mark;
  mark.event_ = make_event(device_, cudaEventDisableTiming | cudaEventBlockingSync);
  check(cudaEventRecord(mark.event_.get(), handle_), "record an event");
  return mark;
}

bool Stream::is_done() const {
  device_.select();
  const cudaError_t status = cudaStreamQuery(handle_);
  if (status != cudaErrorNotReady) check(status, "finish its work");
  return status == cudaSuccess;
}

void Stream::synchronize() const {
  device_.select();
  check(cudaStreamSynchronize(handle_), "finish its work");
}

void Stream::sleep_until_done() const {
  device_.select();
  check(cudaEventRecord(event_.get(), handle_), "record an event");
  check(cudaEventSynchronize(event_.get()), "finish its work");
}

double Stream::seconds_for(const std::function<void()>& work) const {
  device_.select();
  const auto start = make_event(device_, cudaEventDefault);
  const auto end = make_event(device_, cudaEventDefault);
  check(cudaEventRecord(start.get(), handle_), "record an event");
  work();
  check(cudaEventRecord(end.get(), handle_), "record an event");
  synchronize();
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, start.get(), end.get()), "read its clock");
  return milliseconds / 1e3;
}

std::function<void()> Stream::capture(const std::function<void()>& work) const {
  device_.select();
  check(cudaStreamBeginCapture(handle_, cudaStreamCaptureModeThreadLocal), "begin a graph");
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t graph = nullptr;
  const cudaError_t status = cudaStreamEndCapture(handle_, &graph);
  const std::unique_ptr<CUgraph_st, cudaError_t (*)(cudaGraph_t)> recording(graph,
                                                                            cudaGraphDestroy);
  if (failure) std::rethrow_exception(failure);
  check(status, "end a graph");

  cudaGraphExec_t made = nullptr;
  check(cudaGraphInstantiateWithFlags(&made, graph, 0), "instantiate a graph");
  return [this, executable = held_on(device_, made, cudaGraphExecDestroy)] {
    device_.select();
    check(cudaGraphLaunch(executable.get(), handle_), "launch a graph");
  };
}

std::byte* Scratch::take_bytes(int64_t bytes) {
  const int64_t taken = round_up(bytes, kAlignment);
  require(taken <= left_, "internal error: an operation is over the GPU's scratch");
  left_ -= taken;
  next_ += taken;
  return next_ - taken;
}

}  // namespace abyssal::cuda
