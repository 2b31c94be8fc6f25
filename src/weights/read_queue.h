#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <span>
#include <thread>

#include "weights/weight_reader.h"

namespace abyssal {

// Threads that read weights straight from the disk and pack them, in order of arrival. Each read is
// cut into pieces that all threads share, so the first to come is also the first to end. One thread
// at a time may use this.
class ReadQueue {
 public:
  struct Target {
    const WeightReader* reader;
    std::byte* out;
  };
  struct Outcome {
    int id;
    bool is_whole;  // If not, it was dropped or has failed.
    std::exception_ptr error;
  };

  // Ids are below `ids`, and each names at most one read at a time.
  ReadQueue(int ids, int threads);
  ~ReadQueue();

  // A guess is read only while nothing else waits.
  void add(int id, std::span<const Target> targets, bool is_guess);
  enum class Verdict : uint8_t { kOpen, kRight, kWrong };
  // Right guesses become ordinary reads, and wrong ones are dropped.
  void judge_guesses(const std::function<Verdict(int id)>& verdict_on);
  void drop_all();

  // Moves the reads that have ended to `out`. With `waits`, there is then at least one, if any was
  // under way.
  void collect(std::vector<Outcome>& out, bool waits);
  int64_t take_bytes_read();

  // What that many threads take at most, with the published models.
  static int64_t scratch_bytes(int threads) { return threads * (4L << 20); }

 private:
  struct Piece {
    int id;
    Target target;
    Range units;
  };
  struct Progress {
    int pieces_left = 0;
    Outcome outcome;
  };

  void serve();
  void end_piece(int id, bool is_done, const std::exception_ptr& error = {});
  void stop();

  std::mutex mutex_;  // For all but the threads.
  std::condition_variable has_work_;
  std::condition_variable has_outcome_;
  std::deque<Piece> wanted_;
  std::deque<Piece> guessed_;
  std::vector<Progress> progress_;
  std::vector<Outcome> outcomes_;
  int under_way_ = 0;
  int64_t bytes_read_ = 0;
  bool is_stopping_ = false;
  std::vector<std::thread> threads_;
};

// A queue's threads exist only in the parent of a forked process. So the child gets a new queue,
// and abandons the one that it can't join.
class ForkSafeQueue {
 public:
  ForkSafeQueue(int ids, int threads) : ids_(ids), threads_(threads) { get(); }
  ForkSafeQueue(ForkSafeQueue&&) = delete;
  ~ForkSafeQueue() { leave_parents(); }

  ReadQueue& get();

 private:
  void leave_parents();

  int ids_;
  int threads_;
  pid_t process_ = 0;
  std::unique_ptr<ReadQueue> queue_;
};

// Why a model's files can never be read again, if that has happened. Any thread may ask.
class ReadFailure {
 public:
  // Does nothing for a null error. It remembers a FileChanged.
  void rethrow(const std::exception_ptr& error);
  std::string reason() const;

 private:
  mutable std::mutex mutex_;
  std::string reason_;
};

}  // namespace abyssal
