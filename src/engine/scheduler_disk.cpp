// The scheduler's dealings with the prompt cache on disk. A restore is one more way to fill the
// pages that a sequence has taken: it has no rows meanwhile, and then publishes them as usual.
#include "engine/scheduler.h"

namespace abyssal {
namespace {

// Windows are large, so beside the likely places to go on from only so many tokens get one.
constexpr size_t kTokensBetweenWindows = 4096;

}  // namespace

void Scheduler::use_disk(disk::Cache& cache) {
  disk_ = &cache;
  pool_.before_eviction = [&cache](PageId page) {
    for (const disk::Kind kind : {disk::Kind::kPage, disk::Kind::kWindow}) cache.let_go(kind, page);
  };
  pool_.sliding().before_drop = [&cache](PageId owner) {
    cache.let_go(disk::Kind::kWindow, owner);
  };
}

void Scheduler::begin_restore(Sequence& sequence) {
  if (disk_ == nullptr) return;
  save_all(sequence);
  const size_t pages = (sequence.reusable().size() - 1) / page_tokens();
  disk_->extend(sequence.trail, sequence.tokens, sequence.salt, pages);
  sequence.is_restoring = disk_->begin_restore(
      sequence.id, sequence.trail, std::span(sequence.pages).first(pages), sequence.published);
}

// Returns whether it is still under way.
bool Scheduler::poll_restore(Sequence& sequence) {
  if (!sequence.is_restoring) return false;
  const std::optional<disk::Restored> restored = disk_->end_restore(sequence.id);
  if (!restored) return true;
  sequence.is_restoring = false;
  const size_t parted = std::max(sequence.parted, restored->matched);
  if (restored->pages > sequence.published) adopt(sequence, *restored);
  sequence.parted = parted > sequence.published ? parted : 0;
  sequence.reused = std::min(sequence.reused, sequence.cached);
  return false;
}

void Scheduler::adopt(Sequence& sequence, const disk::Restored& restored) {
  release_sliding(sequence, sequence.sliding.size(), false);
  sequence.sliding.clear();
  sequence.cached = static_cast<int>(restored.pages) * page_tokens();
  publish_pages(sequence);

  sequence.slid = restored.pages - restored.windows.size();
  if (!restored.windows.empty()) sequence.sliding.assign(sequence.slid, kNoPage);
  for (const Mapping& file : restored.windows) {
    const PageId owner = sequence.pages[sequence.sliding.size()];
    const bool is_there = pool_.sliding().has(owner);
    sequence.sliding.push_back(pool_.sliding().hold(owner));
    if (!is_there) disk_->fill_window(file, sequence.sliding.back());
  }
  save_all(sequence);
}

void Scheduler::leave_disk(Sequence& sequence) {
  if (disk_ == nullptr) return;
  if (std::exchange(sequence.is_restoring, false)) disk_->cancel_restore(sequence.id);
  save_all(sequence);
}

// Where a sequence starts, goes on or ends, all its pages count as just used.
void Scheduler::save_all(Sequence& sequence) {
  sequence.trail.stamp = disk_->next_stamp();
  save(sequence, 0, sequence.published);
}

// Its published pages from `first` on. The window after `resumed` pages is kept too.
void Scheduler::save(Sequence& sequence, size_t first, size_t resumed) {
  if (disk_ == nullptr) return;
  disk_->extend(sequence.trail, sequence.tokens, sequence.salt, sequence.published);
  const size_t window = settings_.paging.window_pages;
  const size_t spacing = std::max<size_t>(kTokensBetweenWindows / page_tokens(), 1);
  const size_t tail = tail_of(sequence) / page_tokens();
  for (size_t i = first; i < sequence.published; ++i) {
    const PageId page = sequence.pages[i];
    disk_->save(disk::Kind::kPage, sequence.trail, i, page, page);
    const auto serves = [&](size_t pages) { return i < pages && pages <= i + window; };
    if (serves(resumed) || serves(tail) || serves(sequence.parted) ||
        serves((i / spacing + 1) * spacing))
      disk_->save(disk::Kind::kWindow, sequence.trail, i, page, pool_.sliding().page_of(page));
  }
}

}  // namespace abyssal
