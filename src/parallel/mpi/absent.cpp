// Takes the place of all MPI code in a build without it.
#include "abyssal/ranks.h"
#include "core/error.h"

namespace abyssal {

bool has_mpi() { return false; }

std::shared_ptr<Ranks> join_mpi(double /*timeout_seconds*/) {
  fail(
      "several ranks need MPI, which this build did not find: install it (on Debian, "
      "libopenmpi-dev) and build again");
}

}  // namespace abyssal
