#include "parallel/mpi/world.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <numeric>

#include "core/error.h"
#include "parallel/mpi/host_communicator.h"

namespace abyssal {

bool has_mpi() { return true; }

std::shared_ptr<Ranks> join_mpi(double timeout_seconds) {
  require(timeout_seconds >= 1, "rank_timeout must be at least 1 second, not ", timeout_seconds);
  return std::make_shared<mpi::World>(timeout_seconds);
}

namespace mpi {
namespace {

using namespace std::chrono_literals;

constexpr auto kGrace = 5s;
constexpr auto kSpinTime = 5ms;  // Longer than the gap between two decode steps.
constexpr Watchdog::Clock::duration kLongestNap = 10ms;

}  // namespace

World::World(double timeout_seconds) {
  int used = 0;
  MPI_Initialized(&used);
  require(used == 0, "this process has already started MPI, which it can do only once");
  int level = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &level);
  require(level >= MPI_THREAD_SERIALIZED, "this MPI was built without support for threads");
  MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
  MPI_Comm_rank(MPI_COMM_WORLD, &seat_.rank);
  MPI_Comm_size(MPI_COMM_WORLD, &seat_.ranks);
  counts.resize(seat_.ranks);
  offsets.resize(seat_.ranks);
  watchdog_ = std::make_unique<Watchdog>(seat_.rank, seat_.ranks, timeout_seconds);
  const std::vector<std::string> places = exchange(whereabouts());
  seat_ = seat_among(places, seat_.rank);
  watchdog_->set_places(places);
  watcher_ = std::thread([this, timeout_seconds] { keep_watch(timeout_seconds); });
}

void World::check(int status) {
  if (status == MPI_SUCCESS) return;
  char text[MPI_MAX_ERROR_STRING];
  int size = 0;
  MPI_Error_string(status, text, &size);
  fail("MPI failed: ", std::string_view(text, size));
}

void World::keep_watch(double timeout_seconds) {
  constexpr std::chrono::duration<double> kRound = Watchdog::kInterval / 2;
  std::chrono::duration<double> stuck{0};
  std::chrono::duration<double> failed{0};
  while (!leaving_) {
    const int64_t ticks = watchdog_->ticks();
    std::this_thread::sleep_for(kRound);
    if (const std::unique_lock lock(mutex_, std::try_to_lock); lock) watchdog_->tick();
    stuck = watchdog_->ticks() == ticks ? stuck + kRound : 0s;
    if (stuck.count() > timeout_seconds) watchdog_->fail_as_stuck();
    if (failure()) failed += kRound;
    if (failed < kGrace) continue;
    // The program may be waiting for a terminal or a GPU. The launcher then ends the other ranks.
    std::fprintf(stderr, "abyssal: %s\n", failure()->c_str());
    std::_Exit(1);
  }
}

void World::abandon(const std::string& complaint) {
  if (is_forked()) return;
  const std::lock_guard lock(mutex_);
  if (leaving_) return;
  watchdog_->fail(complaint);
  watchdog_->say_farewell(*watchdog_->failure());
}

bool World::leave(const std::string& complaint) {
  if (is_forked()) {
    if (watcher_.joinable()) watcher_.detach();
    return false;
  }
  const std::lock_guard lock(mutex_);
  if (leaving_.exchange(true)) return !watchdog_->any_lost();
  watcher_.join();
  if (!complaint.empty()) watchdog_->fail(complaint);
  watchdog_->say_farewell(watchdog_->failure().value_or(""));
  // Rank 0's program may go on long after it has let go of the model.
  const bool outwaits = seat_.rank > 0 && !watchdog_->failure();
  const Watchdog::Clock::time_point deadline = Watchdog::Clock::now() + kGrace;
  while (!watchdog_->all_answered() && (outwaits || Watchdog::Clock::now() < deadline)) {
    std::this_thread::sleep_for(kLongestNap);
    watchdog_->tick();
  }
  // It waits for every rank. Exiting without it makes the launcher end those that are left.
  if (watchdog_->all_answered() && !watchdog_->any_lost()) MPI_Finalize();
  return !watchdog_->any_lost();
}

void World::throw_if_over() const {
  if (const std::optional<std::string> reason = failure()) fail(*reason);
  require(!leaving_, "this rank has left its job");
  if (const std::optional<int> rank = watchdog_->first_to_leave())
    fail("rank ", *rank, " has left");
}

std::unique_lock<std::mutex> World::enter() {
  require(!is_forked(), "a forked process can't use its parent's ranks");
  return std::unique_lock(mutex_);
}

void World::require_alive() {
  const std::unique_lock lock = enter();
  throw_if_over();
}

void World::wait(Pace pace, const std::function<bool()>& done) {
  const Watchdog::Clock::time_point start = Watchdog::Clock::now();
  std::unique_lock lock = enter();
  watchdog_->begin_wait(pace == Pace::kHurried);
  for (throw_if_over(); !done(); throw_if_over()) {
    watchdog_->tick();  // This loop may leave the watcher no turn.
    lock.unlock();
    const Watchdog::Clock::duration waited = Watchdog::Clock::now() - start;
    if (pace == Pace::kPatient && waited > kSpinTime) {
      std::this_thread::sleep_for(std::min(waited / 16, kLongestNap));
    } else {
      std::this_thread::yield();
    }
    lock.lock();
  }
  watchdog_->end_wait();
}

void World::await(const std::function<Poll()>& poll) {
  wait(Pace::kHurried, [&] {
    const Poll state = poll();
    if (state == Poll::kAdvanced) watchdog_->note_advance();
    return state == Poll::kDone;
  });
}

// The size travels with the start of the message, so that a decode step needs one collective.
void World::broadcast(std::vector<int32_t>& message) try {
  constexpr int kHead = 256;
  const auto send = [&](int32_t* words, int count, Pace pace) {
    run(pace, [&](MPI_Request* request) {
      return MPI_Ibcast(words, count, MPI_INT32_T, 0, MPI_COMM_WORLD, request);
    });
  };
  if (seat_.rank > 0) message.clear();
  auto* words = outbox<int32_t>(kHead + message.size());
  words[0] = static_cast<int32_t>(message.size());
  std::ranges::copy(message, words + 1);
  send(words, kHead, Pace::kPatient);
  const int size = words[0];
  words = outbox<int32_t>(1 + size);
  if (1 + size > kHead) send(words + kHead, 1 + size - kHead, Pace::kHurried);
  message.assign(words + 1, words + 1 + size);
} catch (const Error&) {
  const std::unique_lock lock = enter();
  if (watchdog_->failure() || watchdog_->first_to_leave() != 0) throw;
  message.clear();
}

std::vector<std::string> World::exchange(const std::string& text) {
  require_alive();
  counts[seat_.rank] = static_cast<int>(text.size());
  run(Pace::kPatient, [&](MPI_Request* request) {
    return MPI_Iallgather(MPI_IN_PLACE, 1, MPI_INT, counts.data(), 1, MPI_INT, MPI_COMM_WORLD,
                          request);
  });
  std::exclusive_scan(counts.begin(), counts.end(), offsets.begin(), 0);
  auto* all = inbox<char>(offsets.back() + counts.back() + 1);
  std::ranges::copy(text, all + offsets[seat_.rank]);
  run(Pace::kPatient, [&](MPI_Request* request) {
    return MPI_Iallgatherv(MPI_IN_PLACE, 0, MPI_CHAR, all, counts.data(), offsets.data(), MPI_CHAR,
                           MPI_COMM_WORLD, request);
  });
  std::vector<std::string> texts(seat_.ranks);
  for (int rank = 0; rank < seat_.ranks; ++rank)
    texts[rank].assign(all + offsets[rank], counts[rank]);
  return texts;
}

std::unique_ptr<Communicator> World::host_communicator(ThreadPool& pool) {
  return std::make_unique<HostCommunicator>(*this, pool);
}

}  // namespace mpi
}  // namespace abyssal
