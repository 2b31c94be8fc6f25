#pragma once

#include <mpi.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "parallel/process_group.h"

namespace abyssal::mpi {

// MPI waits for ever for a rank that has gone. So rank 0 and each of the others send one another a
// heartbeat ten times a second, and judge by those.
class Watchdog {
 public:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  Watchdog(int rank, int ranks, double timeout_seconds);

  // Any thread may call these at any time. Even a test for a message can get stuck inside MPI when
  // a rank dies, and then only they can tell.

  void fail(const std::string& reason);
  std::optional<std::string> failure();
  void suspect();
  int64_t ticks() const { return ticks_; }
  void fail_as_stuck();

  // The rest are for whoever may call MPI.

  // Sends, listens and judges, if the interval has passed.
  void tick();

  // Around each wait for the others. One that is `hurried` must advance within the timeout.
  void begin_wait(bool hurried);
  void note_advance() { waited_seconds_ = 0; }
  void end_wait() { hurried_ = false; }

  // Tells the peers that this rank takes no further part.
  void say_farewell(const std::string& complaint);
  // Whether every peer has answered with its own, or is lost.
  bool all_answered() const;
  bool any_lost() const;
  std::optional<int> first_to_leave() const;

  void set_places(std::vector<std::string> places) { places_ = std::move(places); }

 private:
  struct Heartbeat {
    int64_t waits = 0;  // Begun so far. A rank that holds up the others has the fewest.
    int64_t overdue = 0;
  };

  struct Peer {
    int rank = 0;
    Heartbeat heard = {};
    Heartbeat sent = {};
    MPI_Request sending = MPI_REQUEST_NULL;
    double silent_seconds = 0;
    bool left = false;
    bool lost = false;
  };

  void listen();
  void send_heartbeat(Peer& peer);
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
  std::optional<std::string> farewell_;

  std::atomic<int64_t> ticks_ = 0;
  std::atomic<Clock::time_point> suspected_at_ = Clock::time_point();
  std::atomic<int64_t> ticks_when_suspected_ = -1;
  std::mutex failure_mutex_;
  std::optional<std::string> failure_;
};

}  // namespace abyssal::mpi
