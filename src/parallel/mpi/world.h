#pragma once

#include <mutex>
#include <thread>

#include "parallel/mpi/watchdog.h"

namespace abyssal::mpi {

// The job that mpirun started. No call blocks inside MPI: each collective is begun and then polled,
// so that it can be given up. Between those, a thread of its own keeps the watch.
class World final : public ProcessGroup {
 public:
  explicit World(double timeout_seconds);
  ~World() override { leave(""); }

  const Seat& seat() const override { return seat_; }
  std::optional<std::string> failure() const override { return watchdog_->failure(); }
  void suspect() override { watchdog_->suspect(); }
  bool leave(const std::string& complaint) override;

  void broadcast(std::vector<int32_t>& message) override;
  std::vector<std::string> exchange(const std::string& text) override;
  void await(const std::function<Poll()>& poll) override;
  std::unique_ptr<Communicator> host_communicator(ThreadPool& pool) override;
  void abandon(const std::string& complaint) override;

  enum class Pace : uint8_t { kHurried, kPatient };

  // begin(request) starts a collective, which must use only the memory below. One that is given up
  // may go on using it.
  template <typename Begin>
  void run(Pace pace, const Begin& begin) {
    std::optional<MPI_Request> request;
    wait(pace, [&] {
      if (!request) check(begin(&request.emplace()));
      int done = 0;
      check(MPI_Test(&*request, &done, MPI_STATUS_IGNORE));
      return done != 0;
    });
  }

  template <typename T>
  T* outbox(size_t count) {
    return room<T>(outbox_, count);
  }
  template <typename T>
  T* inbox(size_t count) {
    return room<T>(inbox_, count);
  }
  // By rank.
  std::vector<int> counts;
  std::vector<int> offsets;

 private:
  template <typename T>
  T* room(std::vector<std::byte>& box, size_t count) {
    require_alive();
    if (box.size() < count * sizeof(T)) box.resize(count * sizeof(T));
    return reinterpret_cast<T*>(box.data());
  }

  static void check(int status);
  std::unique_lock<std::mutex> enter();
  void require_alive();
  void throw_if_over() const;
  void wait(Pace pace, const std::function<bool()>& done);
  void keep_watch(double timeout_seconds);

  Seat seat_;
  std::mutex mutex_;  // For calls of MPI.
  std::unique_ptr<Watchdog> watchdog_;
  std::atomic<bool> leaving_ = false;
  std::thread watcher_;
  std::vector<std::byte> outbox_;
  std::vector<std::byte> inbox_;
};

}  // namespace abyssal::mpi
