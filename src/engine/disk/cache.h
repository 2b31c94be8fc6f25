#pragma once

#include <sys/types.h>

#include <map>

#include "abyssal/info.h"
#include "engine/disk/restore.h"
#include "engine/disk/writer.h"
#include "model/paging.h"

namespace abyssal::disk {

// What a sequence's pages are known by.
struct Trail {
  std::vector<Digest> keys;
  Stamp stamp = 0;
};

// The prompt cache on disk, as the scheduler sees it. Its calls come from the thread that steps.
// In a forked child, which lacks the other threads, it neither reads nor writes.
class Cache {
 public:
  struct Model {
    std::string identity;
    std::vector<KvCache*> caches;  // They must outlive this.
    Paging paging;
    int pages = 0;
    bool has_draft_layer = false;
  };

  Cache(Folder folder, const Model& model);
  ~Cache();  // Writes what is left.

  // Gives the trail a key for each of so many pages. As in the prefix cache, a key covers the token
  // after its page if there is a draft layer.
  void extend(Trail& trail, std::span<const Token> tokens, std::string_view salt,
              size_t pages) const;
  Stamp next_stamp() { return last_stamp_ = std::max(stamp_of_now(), last_stamp_ + 1); }

  // These two are the Writer's.
  void save(Kind kind, const Trail& trail, size_t index, PageId owner, PageId source);
  void let_go(Kind kind, PageId owner);

  // Starts to fill `pages` from `first` on, unless that one is not on disk.
  bool begin_restore(RequestId id, const Trail& trail, std::span<const PageId> pages, size_t first);
  // Nothing while it is under way.
  std::optional<Restored> end_restore(RequestId id);
  // After this, nothing writes to its pages.
  void cancel_restore(RequestId id);
  void fill_window(const Mapping& file, PageId sliding) const;
  // Until one has ended, or for a moment. For a step that has nothing else to do.
  void await_restore();

  // Any thread may call these.
  void flush();
  DiskCacheTotals totals() const;

 private:
  struct Threads {
    Threads(Store& store, int pages) : writer(store, pages) {}

    Writer writer;
    Restore::Room room;
    std::map<RequestId, Restore> restores;
  };

  bool is_forked() const;

  Store store_;
  Digest model_key_;
  int page_tokens_;
  int lookahead_;
  Stamp last_stamp_ = 0;
  pid_t process_;
  std::unique_ptr<Threads> threads_;
};

}  // namespace abyssal::disk
