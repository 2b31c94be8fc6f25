#pragma once

#include <memory>
#include <optional>
#include <string>

#include "abyssal/options.h"

namespace abyssal {

/// A process's place among those that run one model.
struct Seat {
  int rank = 0;
  int ranks = 1;
  int local_rank = 0;  ///< Among the ranks on its machine.
  int local_ranks = 1;
  int core_sharers = 1;  ///< The ranks that may run on the same cores, itself included.
};

/// The processes of a job. With this in their `Options`, rank 0 makes an `Engine` or a `Benchmark`,
/// one at a time, and all others call `follow`. Threads may share it.
///
/// A job fails when a rank dies, hangs, can't load its shard or disagrees with another. Calls
/// then throw, and a process that has not called `leave` 5 seconds later is ended with status 1.
class Ranks {
 public:
  virtual ~Ranks() = default;

  virtual const Seat& seat() const = 0;
  /// Why the job has failed, if it has.
  virtual std::optional<std::string> failure() const = 0;
  /// For a launcher's SIGTERM, which may mean that a rank has died and that little time is left:
  /// over the next second, half a second of silence counts as death.
  virtual void suspect() = 0;
  /// Ends this rank's part, and fails the job if there is a `complaint`. Returns whether rank 0 was
  /// still there to report one. Destruction calls it too.
  virtual bool leave(const std::string& complaint) = 0;
};

/// Joins the job that mpirun started, which a process can do once. It must not use MPI otherwise.
/// A rank that is silent or holds up a step for `timeout_seconds` fails the job.
std::shared_ptr<Ranks> join_mpi(double timeout_seconds = 60);

/// Whether this build can.
bool has_mpi();

/// Loads this rank's shard, and works on it until rank 0 lets go of the model.
void follow(const ModelSource& model, const Options& options, const Progress& progress = {});

}  // namespace abyssal
