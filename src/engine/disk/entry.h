// One file of the prompt cache: a page of every layer's KV caches. docs/prompt-cache.md has the
// format.
#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/batch.h"
#include "backend/holdings.h"
#include "core/memory.h"
#include "core/sha256.h"

namespace abyssal::disk {

// It enters every key. Raise it when a page's bytes change their layout or their meaning.
constexpr uint32_t kFormatVersion = 1;

enum class Kind : uint8_t { kPage, kWindow };  // A lasting page, or the sliding page beside it.

struct Entry {
  Kind kind = Kind::kPage;
  int index = 0;    // Of the page in its sequence.
  Digest key = {};  // Of the model, the salt and all tokens so far.

  std::string file_name() const;
  // Without the key. Nothing for any name that file_name() doesn't give.
  static std::optional<Entry> named(std::string_view file_name);
};

Mapping entry_buffer(int64_t file_bytes);

// Moves pages between the KV caches and the bytes of their files. Any thread may use it, on pages
// that no step is writing.
class EntryCodec {
 public:
  explicit EntryCodec(std::span<KvCache* const> caches);

  int64_t file_bytes(Kind kind) const;  // Whole disk blocks.

  void pack(Kind kind, PageId page, std::byte* file) const;
  void seal(const Entry& entry, std::byte* file) const;  // Adds the header and the padding.
  bool is_sound(const Entry& entry, const std::byte* file) const;
  // For lasting pages that are all about to be unpacked.
  void prepare(std::span<const PageId> pages) const;
  void unpack(Kind kind, const std::byte* file, PageId page) const;

 private:
  struct Group {
    std::vector<KvCache*> caches;
    int64_t bytes = 0;
  };

  const Group& group(Kind kind) const { return kind == Kind::kPage ? lasting_ : sliding_; }

  Group lasting_;
  Group sliding_;
};

}  // namespace abyssal::disk
