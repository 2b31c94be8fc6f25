#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "core/memory.h"
#include "engine/disk/store.h"

namespace abyssal::disk {

struct Restored {
  size_t pages = 0;    // The sequence can go on from so many, with those that it had.
  size_t matched = 0;  // More than that if the last pages on disk have no window.
  std::vector<Mapping> windows = {};  // The checked files of the last pages' windows.
};

// Reads the rest of one sequence's prefix into pages that it holds, on threads of its own.
class Restore {
 public:
  // Where restores wait for their turn, and the engine for their ends.
  struct Room {
    std::mutex mutex;
    std::condition_variable changed;
    int reading = 0;
  };

  // There is a key for each page that may be restored, and for the `first` before those.
  Restore(Store& store, Room& room, std::vector<Digest> keys, std::vector<PageId> pages,
          size_t first);
  ~Restore();  // Stops it, within one read.

  bool is_done() const { return is_done_; }
  size_t first() const { return first_; }
  Restored take() { return std::move(result_); }  // Once it is done.

 private:
  Entry entry(Kind kind, size_t index) const {
    return {kind, static_cast<int>(index), keys_[index]};
  }
  size_t window_start(size_t pages) const {
    return pages - std::min<size_t>(pages, store_.window_pages);
  }
  void serve();
  Restored read_all() const;
  size_t last_with_window(size_t end) const;
  size_t read_pages(size_t end) const;
  bool read_window(size_t pages, std::vector<Mapping>& files) const;
  bool read(const Entry& entry, Mapping& file) const;

  Store& store_;
  Room& room_;
  std::vector<Digest> keys_;
  std::vector<PageId> pages_;
  size_t first_;
  Restored result_;
  bool has_turn_ = false;
  std::atomic<bool> is_stopping_ = false;
  std::atomic<bool> is_done_ = false;
  std::thread thread_;
};

}  // namespace abyssal::disk
