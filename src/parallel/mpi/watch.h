#pragma once

#include <mpi.h>

#include <chrono>
#include <optional>
#include <string>
#include <vector>

#include "parallel/job.h"

namespace abyssal::mpi {

// MPI waits for ever for a rank that has gone. So rank 0 and each of the others send one another a
// pulse ten times a second, and judge by those. One thread at a time may use it.
class Watch {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  Watch(int rank, int ranks, double timeout_seconds);

  // Sends, listens and judges, if the interval has passed.
  void tick();
  void suspect() { suspicious_seconds_ = 1; }

  // Around each wait for the others. One that is `hurried` must end within the timeout.
  void begin_wait(bool hurried);
  void end_wait() { hurried_ = false; }

  // Tells the peers that this rank takes no further part.
  void say_farewell(const std::string& complaint);
  // Whether every peer has answered with its own, or is lost.
  bool all_answered() const;
  bool any_lost() const;
  std::optional<int> first_to_leave() const;

  void set_places(std::vector<std::string> places) { places_ = std::move(places); }
  void fail(const std::string& reason) { failure_ = failure_.value_or(reason); }
  const std::optional<std::string>& failure() const { return failure_; }

 private:
  struct Pulse {
    int64_t waits = 0;  // Begun so far. A rank that holds up the others has the fewest.
    int64_t overdue = 0;
  };

  struct Peer {
    int rank = 0;
    Pulse heard = {};
    Pulse sent = {};
    MPI_Request sending = MPI_REQUEST_NULL;
    double silent_seconds = 0;
    bool left = false;
    bool lost = false;
  };

  void listen();
  void send_pulse(Peer& peer);
  void find_laggard();

  int rank_;
  double timeout_seconds_;
  MPI_Comm channel_ = MPI_COMM_NULL;
  std::vector<Peer> peers_;
  std::vector<std::string> places_;
  Clock::time_point last_tick_ = Clock::now();
  int64_t waits_ = 0;
  bool hurried_ = false;
  double waited_seconds_ = 0;
  double suspicious_seconds_ = 0;
  std::optional<std::string> farewell_;
  std::optional<std::string> failure_;
};

}  // namespace abyssal::mpi
