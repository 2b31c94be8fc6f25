#pragma once

#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <functional>
#include <vector>

#include "abyssal/ranks.h"
#include "core/thread_pool.h"
#include "parallel/communicator.h"

namespace abyssal {

// The ranks as the engine uses them. All make the same calls in the same order, and get an Error
// once the job has failed.
class ProcessGroup : public Ranks {
 public:
  // These two wait for as long as the others live, and without taking a core.

  // From rank 0 to the rest, who get nothing if it has left.
  virtual void broadcast(std::vector<int32_t>& message) = 0;
  // Every rank's text, by rank.
  virtual std::vector<std::string> exchange(const std::string& text) = 0;

  enum class Poll : uint8_t { kWaiting, kAdvanced, kDone };

  // Polls for the end of something that needs every rank. Each advance starts the timeout anew.
  virtual void await(const std::function<Poll()>& poll) = 0;
  // For tensors in RAM. The pool must outlive it.
  virtual std::unique_ptr<Communicator> host_communicator(ThreadPool& pool) = 0;

  // This rank can't keep step with the others.
  virtual void abandon(const std::string& complaint) = 0;

  std::atomic<bool> has_model = false;

 protected:
  // A forked child has the parent's connections, and must leave them alone.
  bool is_forked() const { return getpid() != process_; }

 private:
  pid_t process_ = getpid();
};

// Null for a rank that is alone.
ProcessGroup* group_of(const Options& options);

inline Seat seat_of(const Options& options) {
  return options.ranks ? options.ranks->seat() : Seat();
}

// Where this process is: its host's name, and after a space the cores that it may use.
std::string whereabouts();
// From every rank's whereabouts.
Seat seat_among(const std::vector<std::string>& all, int rank);
// Such as "rank 1 on node7".
std::string name_among(const std::vector<std::string>& all, int rank);

}  // namespace abyssal
