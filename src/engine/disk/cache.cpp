#include "engine/disk/cache.h"

#include <unistd.h>

#include <chrono>
#include <system_error>

#include "core/error.h"

namespace abyssal::disk {
namespace {

// The next step may have a new request to start.
constexpr std::chrono::milliseconds kLongestWait{10};

Digest key_after(const Digest& before, std::string_view bytes) {
  return sha256(std::string(before.begin(), before.end()).append(bytes));
}

}  // namespace

Cache::Cache(Folder folder, const Model& model)
    : store_{std::move(folder), EntryCodec(model.caches), model.paging.window_pages},
      model_key_(sha256(concat("abyssal prompts ", kFormatVersion, '\n', model.identity))),
      page_tokens_(model.paging.page_tokens),
      lookahead_(model.has_draft_layer ? 1 : 0),
      process_(getpid()) {
  const int64_t least = store_.codec.file_bytes(Kind::kPage) +
                        store_.window_pages * store_.codec.file_bytes(Kind::kWindow);
  require(store_.folder.most_bytes() >= least, "disk_cache_size is ",
          format_bytes(store_.folder.most_bytes()), ", but one page of this model takes ",
          format_bytes(least));
  threads_ = std::make_unique<Threads>(store_, model.pages);
}

Cache::~Cache() {
  if (!is_forked()) return;
  [[maybe_unused]] const Threads* abandoned = threads_.release();  // They can't be joined.
}

bool Cache::is_forked() const { return getpid() != process_; }

// The salt is hashed apart and marked, so that none can pass for a first page's tokens.
void Cache::extend(Trail& trail, std::span<const Token> tokens, std::string_view salt,
                   size_t pages) const {
  for (std::vector<Digest>& keys = trail.keys; keys.size() < pages;) {
    const std::span own = tokens.subspan(keys.size() * page_tokens_, page_tokens_ + lookahead_);
    const Digest before =
        keys.empty() ? key_after(model_key_, "salt " + to_hex(sha256(salt))) : keys.back();
    keys.push_back(
        key_after(before, {reinterpret_cast<const char*>(own.data()), own.size_bytes()}));
  }
}

void Cache::save(Kind kind, const Trail& trail, size_t index, PageId owner, PageId source) {
  if (is_forked()) return;
  const Entry entry{kind, static_cast<int>(index), trail.keys[index]};
  threads_->writer.save(entry, trail.stamp, owner, source);
}

void Cache::let_go(Kind kind, PageId owner) {
  if (!is_forked()) threads_->writer.let_go(kind, owner);
}

bool Cache::begin_restore(RequestId id, const Trail& trail, std::span<const PageId> pages,
                          size_t first) try {
  if (is_forked() || first >= pages.size() ||
      !store_.has({Kind::kPage, static_cast<int>(first), trail.keys[first]}))
    return false;
  const std::span keys = std::span(trail.keys).first(pages.size());
  threads_->restores.try_emplace(id, store_, threads_->room, std::vector(keys.begin(), keys.end()),
                                 std::vector(pages.begin(), pages.end()), first);
  return true;
} catch (const std::system_error&) {  // There is no thread to be had.
  return false;
}

std::optional<Restored> Cache::end_restore(RequestId id) {
  if (is_forked()) return Restored();
  Restore& restore = threads_->restores.at(id);
  if (!restore.is_done()) return {};
  Restored restored = restore.take();
  if (restored.pages > restore.first())
    store_.restored_tokens += static_cast<int64_t>(restored.pages - restore.first()) * page_tokens_;
  threads_->restores.erase(id);
  return restored;
}

void Cache::cancel_restore(RequestId id) {
  if (!is_forked()) threads_->restores.erase(id);
}

void Cache::fill_window(const Mapping& file, PageId sliding) const {
  store_.codec.unpack(Kind::kWindow, file.data(), sliding);
}

void Cache::await_restore() {
  if (is_forked() || threads_->restores.empty()) return;
  std::unique_lock lock(threads_->room.mutex);
  threads_->room.changed.wait_for(lock, kLongestWait, [&] {
    return std::ranges::any_of(threads_->restores,
                               [](const auto& each) { return each.second.is_done(); });
  });
}

void Cache::flush() {
  if (!is_forked()) threads_->writer.flush();
}

DiskCacheTotals Cache::totals() const {
  return {store_.restored_tokens, store_.read_bytes, store_.read_seconds,
          store_.written_bytes,   store_.damaged,    store_.unwritten};
}

}  // namespace abyssal::disk
