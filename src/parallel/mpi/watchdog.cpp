#include "parallel/mpi/watchdog.h"

#include <algorithm>

#include "core/error.h"

namespace abyssal::mpi {
namespace {

enum Tag { kHeartbeat, kFarewell };

constexpr const char* kLost = " has died or stopped answering";
constexpr std::chrono::duration<double> kSuspicion{1};
constexpr std::chrono::duration<double> kSuspectSilence{0.5};
// A longer gap between ticks means that this process was held up, which says nothing of the others.
constexpr double kLongestTick = 0.25;

}  // namespace

Watchdog::Watchdog(int rank, int ranks, double timeout_seconds)
    : rank_(rank), timeout_seconds_(timeout_seconds) {
  MPI_Comm_dup(MPI_COMM_WORLD, &channel_);
  // What can't reach a peer shows as its silence.
  MPI_Comm_set_errhandler(channel_, MPI_ERRORS_RETURN);
  if (rank > 0) peers_.push_back({0});
  for (int other = 1; rank == 0 && other < ranks; ++other) peers_.push_back({other});
}

void Watchdog::fail(const std::string& reason) {
  const std::lock_guard lock(failure_mutex_);
  if (!failure_) failure_ = reason;
}

std::optional<std::string> Watchdog::failure() {
  if (ticks_ == ticks_when_suspected_ && Clock::now() - suspected_at_.load() > kSuspectSilence)
    fail_as_stuck();
  const std::lock_guard lock(failure_mutex_);
  return failure_;
}

void Watchdog::suspect() {
  suspected_at_ = Clock::now();
  ticks_when_suspected_ = ticks();
}

void Watchdog::fail_as_stuck() {
  const bool only_one = places_.size() == 2;
  fail((only_one ? name_among(places_, 1 - rank_) : "a rank") + kLost);
}

void Watchdog::begin_wait(bool hurried) {
  waits_ += 1;
  hurried_ = hurried;
  waited_seconds_ = 0;
}

void Watchdog::tick() {
  const Clock::time_point now = Clock::now();
  if (now - last_tick_ < (farewell_ ? kInterval / 10 : kInterval)) return;
  const double seconds =
      std::min(std::chrono::duration<double>(now - last_tick_).count(), kLongestTick);
  last_tick_ = now;
  waited_seconds_ += seconds;
  for (Peer& peer : peers_) peer.silent_seconds += seconds;

  listen();
  ticks_ += 1;
  const double patience =
      now - suspected_at_.load() < kSuspicion ? kSuspectSilence.count() : timeout_seconds_;
  for (Peer& peer : peers_) {
    if (!farewell_ && !peer.lost) send_heartbeat(peer);
    if (peer.left || peer.lost) continue;
    peer.lost = peer.silent_seconds > patience;
    if (peer.lost) fail(name_among(places_, peer.rank) + kLost);
  }
  if (rank_ == 0) find_laggard();
}

void Watchdog::listen() {
  for (;;) {
    int found = 0;
    MPI_Status status;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, channel_, &found, &status);
    if (found == 0) return;
    Peer& peer = peers_[rank_ == 0 ? status.MPI_SOURCE - 1 : 0];
    peer.silent_seconds = 0;
    if (status.MPI_TAG == kHeartbeat) {
      MPI_Recv(&peer.heard, 2, MPI_INT64_T, peer.rank, kHeartbeat, channel_, MPI_STATUS_IGNORE);
      continue;
    }
    int size = 0;
    MPI_Get_count(&status, MPI_CHAR, &size);
    std::string complaint(size, ' ');
    MPI_Recv(complaint.data(), size, MPI_CHAR, peer.rank, kFarewell, channel_, MPI_STATUS_IGNORE);
    peer.left = true;
    if (size == 0 || farewell_) continue;
    fail(rank_ == 0 ? name_among(places_, peer.rank) + ": " + complaint : complaint);
  }
}

// The send is synchronous, so that none pile up for a peer that has stopped.
void Watchdog::send_heartbeat(Peer& peer) {
  int received = 0;
  MPI_Test(&peer.sending, &received, MPI_STATUS_IGNORE);
  if (received == 0) return;
  peer.sent = {waits_, hurried_ && waited_seconds_ > timeout_seconds_ ? 1 : 0};
  MPI_Issend(&peer.sent, 2, MPI_INT64_T, peer.rank, kHeartbeat, channel_, &peer.sending);
}

void Watchdog::find_laggard() {
  bool overdue = hurried_ && waited_seconds_ > timeout_seconds_;
  int laggard = 0;
  int64_t fewest = waits_;
  int64_t most = waits_;
  for (const Peer& peer : peers_) {
    overdue |= peer.heard.overdue != 0;
    if (peer.heard.waits < fewest) laggard = peer.rank;
    fewest = std::min(fewest, peer.heard.waits);
    most = std::max(most, peer.heard.waits);
  }
  if (!overdue) return;
  if (fewest < most) {
    if (laggard > 0) peers_[laggard - 1].lost = true;
    fail(concat(name_among(places_, laggard), " has held up a step for ", timeout_seconds_, " s"));
  } else if (waited_seconds_ > timeout_seconds_ + 1) {  // After any silence has been noticed.
    fail(concat("every rank has waited ", timeout_seconds_, " s for the others' data"));
  }
}

void Watchdog::say_farewell(const std::string& complaint) {
  constexpr size_t kLongest = 2000;  // Short enough to travel without the receiver's help.
  if (farewell_) return;
  farewell_ = complaint.substr(0, kLongest);
  for (const Peer& peer : peers_) {
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Isend(farewell_->data(), static_cast<int>(farewell_->size()), MPI_CHAR, peer.rank,
              kFarewell, channel_, &request);
    MPI_Request_free(&request);
  }
}

bool Watchdog::all_answered() const {
  return std::ranges::all_of(peers_, [](const Peer& peer) { return peer.left || peer.lost; });
}

std::optional<int> Watchdog::first_to_leave() const {
  const auto found = std::ranges::find_if(peers_, &Peer::left);
  return found != peers_.end() ? std::optional(found->rank) : std::nullopt;
}

bool Watchdog::any_lost() const { return std::ranges::any_of(peers_, &Peer::lost); }

}  // namespace abyssal::mpi
