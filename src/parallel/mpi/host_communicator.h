#pragma once

#include "parallel/mpi/world.h"

namespace abyssal::mpi {

// Terms are always added in the order of their ranks. MPI_Allreduce picks its order by the size of
// the message, which would let a request's batch mates and drafts change its bits.
class HostCommunicator final : public Communicator {
 public:
  HostCommunicator(World& world, ThreadPool& pool)
      : world_(world), pool_(pool), rank_(world.seat().rank), ranks_(world.seat().ranks) {}

  void all_reduce(Tensor x) override;
  void gather(Tensor x, std::span<const int> cuts) override;

 private:
  void sum_everywhere(float* values, int count);
  void sum_in_slices(float* values, int count);
  void gather_all(float* slots, int count);
  void add_up(const float* terms, int term_count, int count, float* sums);
  void copy(const float* from, int count, float* to) { add_up(from, 1, count, to); }

  World& world_;
  ThreadPool& pool_;
  int rank_;
  int ranks_;
};

}  // namespace abyssal::mpi
