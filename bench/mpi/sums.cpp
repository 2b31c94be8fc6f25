// Under mpirun, prints the bytes and the median seconds of sums over the ranks, with no work
// between.
#include <algorithm>
#include <cstdio>

#include "core/stopwatch.h"
#include "parallel/process_group.h"

int main() {
  using namespace abyssal;
  constexpr int kV3Width = 7168;
  const std::shared_ptr<Ranks> ranks = join_mpi();
  ThreadPool pool(1);
  const auto communicator = static_cast<ProcessGroup&>(*ranks).host_communicator(pool);
  for (const int floats : {16, kV3Width, 512 * kV3Width}) {
    std::vector<float> values(floats);
    std::vector<double> seconds(floats > kV3Width ? 21 : 2001);
    for (double& each : seconds)
      each = seconds_taken(
          [&] { communicator->all_reduce(Tensor::contiguous(values.data(), 1, floats)); });
    std::ranges::sort(seconds);
    if (ranks->seat().rank == 0) std::printf("%d %g\n", 4 * floats, seconds[seconds.size() / 2]);
  }
}
