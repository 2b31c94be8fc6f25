#include "engine/disk/restore.h"

#include <algorithm>

#include "core/stopwatch.h"
#include "core/thread_pool.h"
#include "load/disk_cache_memory.h"

namespace abyssal::disk {

Restore::Restore(Store& store, Room& room, std::vector<Digest> keys, std::vector<PageId> pages,
                 size_t first)
    : store_(store),
      room_(room),
      keys_(std::move(keys)),
      pages_(std::move(pages)),
      first_(first),
      thread_([this] { serve(); }) {}

Restore::~Restore() {
  std::unique_lock lock(room_.mutex);
  is_stopping_ = true;
  room_.changed.notify_all();
  lock.unlock();
  thread_.join();
  lock.lock();
  room_.reading -= has_turn_ ? 1 : 0;
  room_.changed.notify_all();
}

void Restore::serve() {
  std::unique_lock lock(room_.mutex);
  room_.changed.wait(lock, [&] { return is_stopping_ || room_.reading < kRestoresAtOnce; });
  if (is_stopping_) return;
  ++room_.reading;
  lock.unlock();
  try {
    store_.read_seconds += seconds_taken([&] { result_ = read_all(); });
  } catch (const std::exception&) {  // Without memory, threads or files, the prompt is computed.
  }
  lock.lock();
  has_turn_ = !result_.windows.empty();  // They count against the memory until they are taken.
  room_.reading -= has_turn_ ? 0 : 1;
  is_done_ = true;
  room_.changed.notify_all();
}

Restored Restore::read_all() const {
  Restored result{.matched = first_};
  while (result.matched < keys_.size() && !is_stopping_ &&
         store_.has(entry(Kind::kPage, result.matched)))
    ++result.matched;
  result.pages = last_with_window(read_pages(last_with_window(result.matched)));
  while (result.pages > first_ && !read_window(result.pages, result.windows))
    result.pages = last_with_window(result.pages - 1);
  return result;
}

// The most pages, up to `end`, after which the disk has a whole window.
size_t Restore::last_with_window(size_t end) const {
  const auto has_window = [&] {
    size_t index = window_start(end);
    while (index < end && store_.has(entry(Kind::kWindow, index))) ++index;
    return index == end;
  };
  while (end > first_ && (is_stopping_ || !has_window())) --end;
  return end;
}

// Returns where the sound pages end. It reads on past a bad one, so that all of those are removed.
size_t Restore::read_pages(size_t end) const {
  const auto count = static_cast<int>(end - first_);
  std::vector<uint8_t> is_sound(count);
  store_.codec.prepare(std::span(pages_).subspan(first_, count));
  std::vector<Mapping> files(kReadersOfARestore);
  // Readers keep far apart, or each would have the kernel clear a huge page for the same place.
  const int stride = ceil_div(count, kReadersOfARestore);
  ThreadPool(kReadersOfARestore).run(stride * kReadersOfARestore, [&](int task, int worker) {
    const int place = task % kReadersOfARestore * stride + task / kReadersOfARestore;
    if (place >= count || !read(entry(Kind::kPage, first_ + place), files[worker])) return;
    store_.codec.unpack(Kind::kPage, files[worker].data(), pages_[first_ + place]);
    is_sound[place] = 1;
  });
  return first_ + (std::ranges::find(is_sound, 0) - is_sound.begin());
}

bool Restore::read_window(size_t pages, std::vector<Mapping>& files) const {
  for (size_t index = window_start(pages); index < pages; ++index) {
    if (read(entry(Kind::kWindow, index), files.emplace_back())) continue;
    files.clear();
    return false;
  }
  return true;
}

// A bad file is removed, so that the entry will be written anew.
bool Restore::read(const Entry& entry, Mapping& file) const {
  if (is_stopping_) return false;
  const int64_t bytes = store_.codec.file_bytes(entry.kind);
  if (file.data() == nullptr) file = entry_buffer(bytes);
  if (store_.folder.read(entry, std::span(file.data(), bytes)) &&
      store_.codec.is_sound(entry, file.data())) {
    store_.read_bytes += bytes;
    return true;
  }
  store_.damaged += store_.folder.remove(entry) ? 1 : 0;
  return false;
}

}  // namespace abyssal::disk
