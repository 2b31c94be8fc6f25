#include "backend/cuda/nccl_communicator.h"

#include <atomic>
#include <cstring>
#include <numeric>
#include <utility>

#include "core/error.h"

namespace abyssal::cuda {
namespace {

constexpr unsigned kSumsBetweenMarks = 8;  // Four layers. Each mark costs a decode step a copy.

}  // namespace

NcclCommunicator::NcclCommunicator(ProcessGroup& group, const Stream& stream,
                                   std::function<void()> drop_graphs)
    : group_(group),
      stream_(stream),
      drop_graphs_(std::move(drop_graphs)),
      zero_(allocate_on(stream.device(), sizeof(int))),
      mark_(allocate_pinned(stream.device(), sizeof(int))) {
  stream.zero(zero_.get(), sizeof(int));
  *reinterpret_cast<int*>(mark_.get()) = 1;
  const Seat& seat = group.seat();
  Nccl::Id id{};
  if (seat.rank == 0) check(nccl_.get_unique_id(&id));
  // Every rank has found its library by the end of this, so none waits below for one that hasn't.
  const std::string leaders = group.exchange({id.bytes, sizeof id})[0];
  std::memcpy(id.bytes, leaders.data(), sizeof id);
  const int status = nccl_.comm_init_rank(&comm_, seat.ranks, id, seat.rank);
  require(status != Nccl::kInvalidUsage, "NCCL refused these ranks: each needs a GPU of its own");
  check(status);
  try {
    warm_up();
  } catch (const Error&) {
    close();
    throw;
  }
}

// NCCL takes its buffers at the first use of each route, and picks the route by the size.
void NcclCommunicator::warm_up() {
  constexpr int kLarge = 1 << 20;
  const Memory memory = allocate_on(stream_.device(), kLarge * sizeof(float));
  stream_.zero(memory.get(), kLarge * sizeof(float));
  const Tensor zeros = Tensor::contiguous(reinterpret_cast<float*>(memory.get()), 1, kLarge);
  std::vector<int> cuts(group_.seat().ranks + 1);
  std::iota(cuts.begin(), cuts.end(), 0);
  all_reduce(zeros.columns(0, 1));
  all_reduce(zeros);
  gather(zeros, cuts);
  has_advanced();  // Clears the mark.
}

// Unlike ncclCommDestroy, this also ends kernels that wait for a lost rank.
void NcclCommunicator::close() {
  drop_graphs_();
  if (comm_ != nullptr) nccl_.comm_abort(std::exchange(comm_, nullptr));
}

void NcclCommunicator::check(int status) const {
  if (status != Nccl::kSuccess)
    fail("NCCL failed: ", nccl_.get_error_string(status), "; NCCL_DEBUG=WARN makes it say more");
}

void NcclCommunicator::all_reduce(Tensor x) {
  stream_.device().select();
  check(nccl_.all_reduce(x.data, x.data, int64_t{x.rows} * x.width, Nccl::kFloat, Nccl::kSum, comm_,
                         stream_.handle()));
  if (sums_++ % kSumsBetweenMarks == 0) stream_.copy(mark_.get(), zero_.get(), sizeof(int));
}

bool NcclCommunicator::has_advanced() const {
  const std::atomic_ref mark(*reinterpret_cast<int*>(mark_.get()));
  return mark.load() == 0 && mark.exchange(1) == 0;
}

void NcclCommunicator::gather(Tensor x, std::span<const int> cuts) {
  stream_.device().select();
  const Seat& seat = group_.seat();
  check(nccl_.group_start());
  for (int rank = 1; rank < seat.ranks; ++rank) {
    const Tensor part = x.columns(cuts[rank], cuts[rank + 1] - cuts[rank]);
    for (int row = 0; row < x.rows; ++row) {
      if (seat.rank == 0)
        check(nccl_.recv(part.at(row), part.width, Nccl::kFloat, rank, comm_, stream_.handle()));
      if (seat.rank == rank)
        check(nccl_.send(part.at(row), part.width, Nccl::kFloat, 0, comm_, stream_.handle()));
    }
  }
  check(nccl_.group_end());
  finish();  // Reading the logits would wait too, but could not be given up.
}

void NcclCommunicator::finish() {
  try {
    group_.await([&] {
      int status = Nccl::kSuccess;
      check(nccl_.comm_get_async_error(comm_, &status));
      check(status);
      if (stream_.is_done()) return ProcessGroup::Poll::kDone;
      return has_advanced() ? ProcessGroup::Poll::kAdvanced : ProcessGroup::Poll::kWaiting;
    });
  } catch (const Error&) {
    close();
    throw;
  }
}

}  // namespace abyssal::cuda
