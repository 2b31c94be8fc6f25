#pragma once

#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>

#include "core/memory.h"
#include "engine/disk/store.h"

namespace abyssal::disk {

// A thread that writes published pages, in the order given. It takes each from the KV cache when
// its turn comes, so a backlog costs no memory, and its caller never waits for the disk.
//
// A place is a lasting page of the pool and a kind, and has at most one job.
class Writer {
 public:
  Writer(Store& store, int pages);
  ~Writer();  // Ends its work first.

  // Renews the entry, or else writes it from `source`: `owner` itself, its sliding page, or
  // kNoPage.
  void save(const Entry& entry, Stamp stamp, PageId owner, PageId source);
  // Must come before the source of that place is overwritten. It may copy the page.
  void let_go(Kind kind, PageId owner);
  // Waits for the jobs that there are now, but for any that save() puts back. Any thread may.
  void flush();

 private:
  struct Job {
    Entry entry;
    Stamp stamp = 0;
    PageId owner = kNoPage;  // None after let_go(), and the same for the source.
    PageId source = kNoPage;
    int64_t number = 0;
    Mapping rescued = {};
  };
  using Jobs = std::list<Job>;

  struct Place {
    std::optional<Jobs::iterator> job;
    bool is_stored = false;  // When it was last looked for.
  };

  Place& place_of(Kind kind, PageId owner) { return places_[2 * owner + static_cast<int>(kind)]; }
  bool is_current(Jobs::iterator job) const { return is_busy_ && job == jobs_.begin(); }
  bool rescue(Job& job);
  void serve();
  bool carry_out(Job& job, std::unique_lock<std::mutex>& lock);

  Store& store_;
  Mapping buffer_;
  std::mutex mutex_;  // For all below. It is never held during a copy by the thread, or a write.
  std::condition_variable changed_;
  Jobs jobs_;
  std::vector<Place> places_;
  int64_t jobs_given_ = 0;
  int64_t rescued_bytes_ = 0;
  bool is_busy_ = false;  // With the first job.
  bool is_copying_ = false;
  bool is_stopping_ = false;
  std::thread thread_;
};

}  // namespace abyssal::disk
