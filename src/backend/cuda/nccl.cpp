#include "backend/cuda/nccl.h"

#include <dlfcn.h>

#include "core/error.h"

namespace abyssal::cuda {

const Nccl& load_nccl() {
  static const Nccl nccl = [] {
    void* library = dlopen("libnccl.so.2", RTLD_NOW);
    if (library == nullptr) {
      fail("several GPUs need NCCL: install NVIDIA's libnccl2, or add its folder to ",
           "LD_LIBRARY_PATH (", dlerror(), ")");
    }
    const auto find = [&]<typename Function>(Function& function, const char* name) {
      function = reinterpret_cast<Function>(dlsym(library, name));
      require(function != nullptr, "this NCCL lacks ", name, ": install a later one");
    };
    Nccl found{};
    find(found.get_error_string, "ncclGetErrorString");
    find(found.get_unique_id, "ncclGetUniqueId");
    find(found.comm_init_rank, "ncclCommInitRank");
    find(found.comm_abort, "ncclCommAbort");
    find(found.comm_get_async_error, "ncclCommGetAsyncError");
    find(found.all_reduce, "ncclAllReduce");
    find(found.send, "ncclSend");
    find(found.recv, "ncclRecv");
    find(found.group_start, "ncclGroupStart");
    find(found.group_end, "ncclGroupEnd");
    return found;
  }();
  return nccl;
}

}  // namespace abyssal::cuda
