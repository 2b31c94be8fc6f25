#include "parallel/mpi/host_communicator.h"

#include <algorithm>

#include "core/numbers.h"

namespace abyssal::mpi {
namespace {

constexpr int kPieceFloats = 1 << 20;  // Bounds the buffers.
constexpr int kTaskFloats = 1 << 13;
// Up to here, sending more costs less than a second round.
constexpr int kMostSpareFloats = 1 << 14;

}  // namespace

void HostCommunicator::all_reduce(Tensor x) {
  const int64_t total = int64_t{x.rows} * x.width;
  for (int64_t done = 0; done < total; done += kPieceFloats) {
    const auto count = static_cast<int>(std::min<int64_t>(kPieceFloats, total - done));
    if (int64_t{count} * (ranks_ - 2) <= kMostSpareFloats) {
      sum_everywhere(x.data + done, count);
    } else {
      sum_in_slices(x.data + done, count);
    }
  }
}

// One round, in which each rank gets every term.
void HostCommunicator::sum_everywhere(float* values, int count) {
  auto* terms = world_.inbox<float>(int64_t{ranks_} * count);
  copy(values, count, terms + int64_t{rank_} * count);
  gather_all(terms, count);
  add_up(terms, ranks_, count, values);
}

// Two rounds: each rank gets the terms of one slice, and then everyone's sums.
void HostCommunicator::sum_in_slices(float* values, int count) {
  const int slice = ceil_div(count, ranks_);
  auto* own = world_.outbox<float>(int64_t{ranks_} * slice);
  auto* terms = world_.inbox<float>(int64_t{ranks_} * slice);
  copy(values, count, own);
  world_.run(World::Pace::kHurried, [&](MPI_Request* request) {
    return MPI_Ialltoall(own, slice, MPI_FLOAT, terms, slice, MPI_FLOAT, MPI_COMM_WORLD, request);
  });
  add_up(terms, ranks_, slice, own + int64_t{rank_} * slice);
  gather_all(own, slice);
  copy(own, count, values);
}

// `slots` is [ranks, count], with this rank's filled.
void HostCommunicator::gather_all(float* slots, int count) {
  world_.run(World::Pace::kHurried, [&](MPI_Request* request) {
    return MPI_Iallgather(MPI_IN_PLACE, count, MPI_FLOAT, slots, count, MPI_FLOAT, MPI_COMM_WORLD,
                          request);
  });
}

// `terms` is [term_count, count].
void HostCommunicator::add_up(const float* terms, int term_count, int count, float* sums) {
  pool_.run(ceil_div(count, kTaskFloats), [&](int task, int) {
    const int first = task * kTaskFloats;
    const int size = std::min(kTaskFloats, count - first);
    float* out = sums + first;
    std::copy_n(terms + first, size, out);
    for (int64_t term = 1; term < term_count; ++term)
      std::transform(out, out + size, terms + term * count + first, out, std::plus());
  });
}

void HostCommunicator::gather(Tensor x, std::span<const int> cuts) {
  auto* blocks = world_.inbox<float>(int64_t{x.rows} * x.width);  // [rank][row][its columns]
  for (int rank = 0; rank < ranks_; ++rank) {
    world_.offsets[rank] = x.rows * cuts[rank];
    world_.counts[rank] = x.rows * (cuts[rank + 1] - cuts[rank]);
  }
  const auto block_of = [&](int rank) {
    return Tensor::contiguous(blocks + world_.offsets[rank], x.rows, cuts[rank + 1] - cuts[rank]);
  };
  const Tensor own = block_of(rank_);
  for (int row = 0; rank_ > 0 && row < x.rows; ++row)
    copy(x.at(row) + cuts[rank_], own.width, own.at(row));
  world_.run(World::Pace::kHurried, [&](MPI_Request* request) {
    return MPI_Igatherv(rank_ == 0 ? MPI_IN_PLACE : own.data, world_.counts[rank_], MPI_FLOAT,
                        blocks, world_.counts.data(), world_.offsets.data(), MPI_FLOAT, 0,
                        MPI_COMM_WORLD, request);
  });
  for (int rank = 1; rank_ == 0 && rank < ranks_; ++rank) {
    const Tensor block = block_of(rank);
    for (int row = 0; row < x.rows; ++row) copy(block.at(row), block.width, x.at(row) + cuts[rank]);
  }
}

}  // namespace abyssal::mpi
