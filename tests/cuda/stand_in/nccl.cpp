// NCCL for processes on the stand-in: each call is a step of its stream, and data goes through
// named pipes. So it runs as late as other work does, and graphs replay it.
#include "backend/cuda/nccl.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <filesystem>
#include <string>
#include <vector>

namespace abyssal::cuda {

struct NcclComm {
  int rank = 0;
  int ranks = 0;
  std::filesystem::path folder;
  std::deque<std::function<void()>> steps = {};  // Graphs keep their addresses.
  std::vector<int> pipes = {};                   // [from][to]
  void* buffers = nullptr;                       // Taken at the first call, as NCCL's are.

  void send(const void* from, size_t floats, int peer) const {
    const auto bytes = static_cast<ssize_t>(4 * floats);
    if (write(pipes[rank * ranks + peer], from, bytes) != bytes) stand_in::fault("a send failed");
  }

  void receive(void* to, size_t floats, int peer) const {
    for (size_t done = 0; done < 4 * floats;) {
      const ssize_t got =
          read(pipes[peer * ranks + rank], static_cast<char*>(to) + done, 4 * floats - done);
      if (got <= 0) stand_in::fault("a receive failed");
      done += got;
    }
  }

  void sum(float* values, size_t count) const {
    if (rank > 0) {
      send(values, count, 0);
      return receive(values, count, 0);
    }
    std::vector<float> term(count);
    for (int peer = 1; peer < ranks; ++peer) {
      receive(term.data(), count, peer);
      std::transform(term.begin(), term.end(), values, values, std::plus());
    }
    for (int peer = 1; peer < ranks; ++peer) send(values, count, peer);
  }

  int enqueue(cudaStream_t stream, std::function<void()> step) {
    if (buffers == nullptr) cudaMalloc(&buffers, 1 << 20);
    const auto run = [](void* erased) { (*static_cast<std::function<void()>*>(erased))(); };
    return cudaLaunchHostFunc(stream, run, &steps.emplace_back(std::move(step)));
  }
};

namespace {

int open_groups = 0;

int get_unique_id(Nccl::Id* id) {
  std::strcpy(id->bytes, "/tmp/abyssal-nccl-XXXXXX");
  return mkdtemp(id->bytes) != nullptr ? Nccl::kSuccess : 2;
}

int comm_init_rank(Nccl::Comm* comm, int ranks, Nccl::Id id, int rank) {
  *comm = new NcclComm{rank, ranks, id.bytes};
  for (int pair = 0; pair < ranks * ranks; ++pair) {
    const std::filesystem::path path = (*comm)->folder / std::to_string(pair);
    mkfifo(path.c_str(), 0600);
    (*comm)->pipes.push_back(open(path.c_str(), O_RDWR));
  }
  return Nccl::kSuccess;
}

int comm_abort(Nccl::Comm comm) {
  for (const int pipe : comm->pipes) close(pipe);
  if (comm->rank == 0) std::filesystem::remove_all(comm->folder);
  if (comm->buffers != nullptr) cudaFreeAsync(comm->buffers, nullptr);
  delete comm;
  return Nccl::kSuccess;
}

int all_reduce(const void* from, void* to, size_t count, int /*type*/, int /*operation*/,
               Nccl::Comm comm, cudaStream_t stream) {
  return comm->enqueue(stream, [=] {
    std::memmove(to, from, 4 * count);
    comm->sum(static_cast<float*>(to), count);
  });
}

int send(const void* from, size_t count, int /*type*/, int peer, Nccl::Comm comm,
         cudaStream_t stream) {
  if (open_groups == 0) stand_in::fault("a send outside a group may block");
  return comm->enqueue(stream, [=] { comm->send(from, count, peer); });
}

int recv(void* to, size_t count, int /*type*/, int peer, Nccl::Comm comm, cudaStream_t stream) {
  if (open_groups == 0) stand_in::fault("a receive outside a group may block");
  return comm->enqueue(stream, [=] { comm->receive(to, count, peer); });
}

}  // namespace

const Nccl& load_nccl() {
  static const Nccl nccl = {[](int) { return "system error"; },
                            get_unique_id,
                            comm_init_rank,
                            comm_abort,
                            [](Nccl::Comm, int* status) { return *status = Nccl::kSuccess; },
                            all_reduce,
                            send,
                            recv,
                            [] { return ++open_groups > 0 ? Nccl::kSuccess : 5; },
                            [] { return --open_groups >= 0 ? Nccl::kSuccess : 5; }};
  return nccl;
}

}  // namespace abyssal::cuda
