#include "weights/read_queue.h"

#include <unistd.h>

#include <system_error>
#include <utility>

#include "core/error.h"

namespace abyssal {

ReadQueue::ReadQueue(int ids, int threads) : progress_(ids) {
  try {
    while (std::ssize(threads_) < threads) threads_.emplace_back([this] { serve(); });
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start ", threads, " threads to read weights: ", error.what());
  }
}

ReadQueue::~ReadQueue() { stop(); }

void ReadQueue::stop() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  has_work_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void ReadQueue::add(int id, std::span<const Target> targets, bool is_guess) {
  {
    const std::lock_guard lock(mutex_);
    Progress& progress = progress_[id] = {0, {id, true, {}}};
    for (const Target& target : targets) {
      const int units = target.reader->units();
      const int step = target.reader->units_in(kDirectReadBytes);
      for (int first = 0; first < units; first += step, ++progress.pieces_left)
        (is_guess ? guessed_ : wanted_)
            .push_back({id, target, {first, std::min(step, units - first)}});
    }
    ++under_way_;
  }
  has_work_.notify_all();
}

void ReadQueue::judge_guesses(const std::function<Verdict(int)>& verdict_on) {
  const std::lock_guard lock(mutex_);
  std::erase_if(guessed_, [&](const Piece& piece) {
    const Verdict verdict = verdict_on(piece.id);
    if (verdict == Verdict::kRight) wanted_.push_back(piece);
    if (verdict == Verdict::kWrong) end_piece(piece.id, false);
    return verdict != Verdict::kOpen;
  });
}

void ReadQueue::drop_all() {
  const std::lock_guard lock(mutex_);
  for (std::deque<Piece>* queue : {&wanted_, &guessed_}) {
    for (const Piece& piece : *queue) end_piece(piece.id, false);
    queue->clear();
  }
}

void ReadQueue::collect(std::vector<Outcome>& out, bool waits) {
  std::unique_lock lock(mutex_);
  if (waits) has_outcome_.wait(lock, [&] { return !outcomes_.empty() || under_way_ == 0; });
  out.clear();
  out.swap(outcomes_);
}

int64_t ReadQueue::take_bytes_read() {
  const std::lock_guard lock(mutex_);
  return std::exchange(bytes_read_, 0);
}

void ReadQueue::serve() {
  ReaderScratch scratch(ReadBuffer::Way::kDirect);
  std::unique_lock lock(mutex_);
  while (true) {
    has_work_.wait(lock, [&] { return is_stopping_ || !wanted_.empty() || !guessed_.empty(); });
    if (is_stopping_) return;
    std::deque<Piece>& queue = wanted_.empty() ? guessed_ : wanted_;
    const Piece piece = queue.front();
    queue.pop_front();
    lock.unlock();
    std::exception_ptr error;
    try {
      piece.target.reader->read(piece.units, scratch, piece.target.out);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    bytes_read_ += scratch.buffer.bytes_read();
    end_piece(piece.id, !error, error);
  }
}

void ReadQueue::end_piece(int id, bool is_done, const std::exception_ptr& error) {
  auto& [pieces_left, outcome] = progress_[id];
  outcome.is_whole &= is_done;
  if (!outcome.error) outcome.error = error;
  if (--pieces_left > 0) return;
  outcomes_.push_back(std::move(outcome));
  --under_way_;
  has_outcome_.notify_one();
}

void ForkSafeQueue::leave_parents() {
  if (process_ == getpid()) return;
  [[maybe_unused]] const ReadQueue* abandoned = queue_.release();
}

ReadQueue& ForkSafeQueue::get() {
  leave_parents();
  if (!queue_) queue_ = std::make_unique<ReadQueue>(ids_, threads_);
  process_ = getpid();
  return *queue_;
}

void ReadFailure::rethrow(const std::exception_ptr& error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const FileChanged& change) {
    const std::lock_guard lock(mutex_);
    reason_ = change.what();
    throw;
  }
}

std::string ReadFailure::reason() const {
  const std::lock_guard lock(mutex_);
  return reason_;
}

}  // namespace abyssal
