// The little of NCCL 2's interface that is used. The library is loaded only when several ranks have
// GPUs, so no build needs it.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace abyssal::cuda {

struct Nccl {
  using Comm = struct NcclComm*;
  struct Id {
    char bytes[128];
  };
  static constexpr int kSuccess = 0;
  static constexpr int kInvalidUsage = 5;
  static constexpr int kSum = 0;
  static constexpr int kFloat = 7;

  const char* (*get_error_string)(int status);
  int (*get_unique_id)(Id* id);
  int (*comm_init_rank)(Comm* comm, int ranks, Id id, int rank);
  int (*comm_abort)(Comm comm);
  int (*comm_get_async_error)(Comm comm, int* status);
  int (*all_reduce)(const void* from, void* to, size_t count, int type, int operation, Comm comm,
                    cudaStream_t stream);
  int (*send)(const void* from, size_t count, int type, int peer, Comm comm, cudaStream_t stream);
  int (*recv)(void* to, size_t count, int type, int peer, Comm comm, cudaStream_t stream);
  int (*group_start)();
  int (*group_end)();
};

// Throws, saying what to install, if it isn't there.
const Nccl& load_nccl();

}  // namespace abyssal::cuda
