#include "engine/disk/writer.h"

#include <system_error>

#include "core/error.h"
#include "load/disk_cache_memory.h"

namespace abyssal::disk {

Writer::Writer(Store& store, int pages)
    : store_(store),
      buffer_(entry_buffer(
          std::max(store.codec.file_bytes(Kind::kPage), store.codec.file_bytes(Kind::kWindow)))),
      places_(2 * static_cast<size_t>(pages)) {
  try {
    thread_ = std::thread([this] { serve(); });
  } catch (const std::system_error& error) {
    fail("cannot start a thread for disk_cache: ", error.what());
  }
}

Writer::~Writer() {
  {
    const std::lock_guard lock(mutex_);
    is_stopping_ = true;
  }
  changed_.notify_all();
  thread_.join();
}

void Writer::save(const Entry& entry, Stamp stamp, PageId owner, PageId source) {
  const std::lock_guard lock(mutex_);
  std::optional<Jobs::iterator>& job = place_of(entry.kind, owner).job;
  if (!job) job = jobs_.insert(jobs_.end(), {entry, stamp, owner});
  (*job)->stamp = std::max((*job)->stamp, stamp);
  (*job)->source = source;
  if (is_current(*job)) return;
  (*job)->number = ++jobs_given_;
  jobs_.splice(jobs_.end(), jobs_, *job);  // Behind the pages before it, which were just given.
  changed_.notify_all();
}

void Writer::let_go(Kind kind, PageId owner) {
  std::unique_lock lock(mutex_);
  Place& place = place_of(kind, owner);
  changed_.wait(lock, [&] { return !(place.job && is_current(*place.job) && is_copying_); });
  const auto [job, is_stored] = std::exchange(place, {});
  if (!job) return;
  const bool is_needed = !is_stored && (*job)->source != kNoPage;
  const bool is_rescued = is_needed && rescue(**job);
  (*job)->owner = (*job)->source = kNoPage;
  if (is_rescued || is_current(*job)) return;
  store_.unwritten += is_needed ? 1 : 0;
  if (jobs_.size() <= 2 * places_.size()) return;  // It can still renew the entry.
  jobs_.erase(*job);
  changed_.notify_all();
}

void Writer::flush() {
  std::unique_lock lock(mutex_);
  const int64_t last = jobs_given_;
  changed_.wait(lock, [&] { return jobs_.empty() || jobs_.front().number > last; });
}

bool Writer::rescue(Job& job) try {
  const int64_t bytes = store_.codec.file_bytes(job.entry.kind);
  if (rescued_bytes_ + bytes > kRescuedBytes) return false;
  job.rescued = Mapping(bytes, Mapping::Pages::kHuge, Mapping::Readers::kOneEach);
  store_.codec.pack(job.entry.kind, job.source, job.rescued.data());
  rescued_bytes_ += bytes;
  return true;
} catch (const Error&) {
  return false;
}

void Writer::serve() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [&] { return is_stopping_ || !jobs_.empty(); });
    if (jobs_.empty()) return;
    is_busy_ = true;
    Job& job = jobs_.front();
    const Stamp stamp = job.stamp;
    const bool is_stored = carry_out(job, lock);
    is_busy_ = false;
    if (job.stamp != stamp) continue;  // It was given again meanwhile.
    if (job.owner != kNoPage) place_of(job.entry.kind, job.owner) = {{}, is_stored};
    if (job.rescued.data() != nullptr) rescued_bytes_ -= store_.codec.file_bytes(job.entry.kind);
    jobs_.pop_front();
    changed_.notify_all();
  }
}

bool Writer::carry_out(Job& job, std::unique_lock<std::mutex>& lock) {
  const auto unlocked = [&](const auto& work) {
    lock.unlock();
    bool is_done = false;
    try {
      is_done = work();
    } catch (const std::bad_alloc&) {  // That too costs only the entry.
    }
    lock.lock();
    return is_done;
  };
  const Entry& entry = job.entry;
  const Stamp stamp = job.stamp;
  const int64_t bytes = store_.codec.file_bytes(entry.kind);
  if (unlocked([&] { return store_.folder.renew(entry, bytes, stamp); })) return true;

  std::byte* file = job.rescued.data();
  if (file == nullptr) {
    const PageId source = job.source;
    if (source == kNoPage) return false;
    file = buffer_.data();
    is_copying_ = true;
    lock.unlock();
    store_.codec.pack(entry.kind, source, file);
    lock.lock();
    is_copying_ = false;
    changed_.notify_all();
  }
  const bool is_written = unlocked([&] {
    store_.codec.seal(entry, file);
    return store_.folder.write(entry, std::span(file, bytes), stamp);
  });
  store_.written_bytes += is_written ? bytes : 0;
  store_.unwritten += is_written ? 0 : 1;
  return is_written;
}

}  // namespace abyssal::disk
