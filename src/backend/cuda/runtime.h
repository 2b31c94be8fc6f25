// All use of the CUDA runtime. Failures become errors.
//
// Each call makes its device the thread's, and leaves it so. Going back would start a context on a
// GPU that may never have been used, which takes hundreds of megabytes of it.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>

namespace abyssal::cuda {

void check(cudaError_t status, const char* action);

struct Card {
  // Throws, saying what is missing, unless our kernels can run on it.
  explicit Card(int ordinal);

  void select() const;
  int64_t free_bytes() const;

  int ordinal;
  std::string name;
  int capability = 0;  // Such as 90.
  int processors = 0;
  int shared_per_block = 0;
  int shared_per_processor = 0;
  bool has_clusters = false;  // Both the card and the code that it runs.
};

// Freeing either kind waits for all work on the device.
using Memory = std::shared_ptr<std::byte>;
Memory allocate_on(const Card& device, int64_t bytes);
Memory allocate_pinned(const Card& device, int64_t bytes);  // Kernels can read it too.
// Pins whole pages that the caller has, until the result is let go. Null if the driver won't.
Memory pin_in_place(const Card& device, std::span<const std::byte> pages);

// A point in a stream's work. An empty one has always been passed.
class Mark {
 public:
  void wait() const;  // Asleep.

 private:
  friend class Stream;
  std::shared_ptr<CUevent_st> event_;
};

struct Grid {
  dim3 blocks;
  int threads = 0;
  int shared_bytes = 0;
  int cluster = 1;  // Blocks along x that run together and can write each other's shared memory.
};

class Stream {
 public:
  explicit Stream(const Card& device);
  Stream(const Card& device, cudaStream_t borrowed) : device_(device), handle_(borrowed) {}

  const Card& device() const { return device_; }
  cudaStream_t handle() const { return handle_; }

  template <typename Params>
  void launch(void (*kernel)(Params), const Grid& grid, const Params& params) const {
    if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
    device_.select();
    cudaLaunchAttribute cluster{};
    const cudaLaunchConfig_t config = configure(reinterpret_cast<void*>(kernel), grid, cluster);
    check(cudaLaunchKernelEx(&config, kernel, params), "launch a kernel");
  }

  // In either direction. Host memory must stay as it is until the stream gets there: see Uploader.
  void copy(void* to, const void* from, int64_t bytes) const;
  void zero(void* memory, int64_t bytes) const;
  // On a thread of the driver, which must make no CUDA call.
  void call(void (*function)(void*), void* argument) const;
  // It is freed in the stream's order, without waiting.
  Memory allocate(int64_t bytes) const;

  // Later work here waits for all that `other` has now. Only for a stream that we made.
  void follow(const Stream& other) const;
  void follow(const Mark& mark) const;
  Mark mark() const;  // After all that the stream has now.
  bool is_done() const;
  void synchronize() const;
  // The same, but it gives the core up instead of spinning. Only for a stream that we made.
  void sleep_until_done() const;
  // The device's time for what `work` enqueues.
  double seconds_for(const std::function<void()>& work) const;

  // Records what `work` enqueues instead of running it. The result enqueues it all in one call.
  std::function<void()> capture(const std::function<void()>& work) const;

 private:
  cudaLaunchConfig_t configure(const void* kernel, const Grid& grid,
                               cudaLaunchAttribute& cluster) const;

  const Card& device_;
  cudaStream_t handle_ = nullptr;
  std::shared_ptr<CUstream_st> owned_;
  std::shared_ptr<CUevent_st> event_;
};

// What is left of a block of device memory. Operations run in order, so each takes a copy and
// carves from the same start.
class Scratch {
 public:
  static constexpr int64_t kAlignment = 256;
  static constexpr int64_t kSlack = 16 * kAlignment;  // For the rounding of one operation's pieces.

  Scratch(std::byte* memory, int64_t bytes) : next_(memory), left_(bytes) {}

  int64_t left() const { return left_; }
  template <typename T>
  T* take(int64_t count) {
    return reinterpret_cast<T*>(take_bytes(count * sizeof(T)));
  }

 private:
  std::byte* take_bytes(int64_t bytes);

  std::byte* next_;
  int64_t left_;
};

}  // namespace abyssal::cuda
