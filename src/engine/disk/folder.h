#pragma once

#include <filesystem>
#include <tuple>

#include "engine/disk/entry.h"

namespace abyssal::disk {

// When an entry was last used, in nanoseconds. It is kept as the file's time of writing.
using Stamp = int64_t;

Stamp stamp_of_now();

// The files of the prompt cache, in a private folder of their own that processes may share.
//
// Entries leave in order of their stamps, and of equal ones the latest in its sequence first. A use
// gives all of a sequence's pages one stamp, so a page outlasts those that continue it.
//
// Readers take no lock. A writer locks the file "usage", which holds the size of all entries or
// more. It writes to "incoming" and renames that, so a killed one leaves nothing else behind.
//
// Memory starts on a disk block and has whole ones. A faulty disk throws nothing.
class Folder {
 public:
  // It lies inside `parent`. Both are made if need be.
  Folder(const std::filesystem::path& parent, int64_t most_bytes);

  int64_t most_bytes() const { return most_bytes_; }

  // Any thread may call these. A file of another size counts as absent.
  bool has(const Entry& entry, int64_t bytes) const;
  // Throws if the process is out of descriptors, which says nothing about the file.
  bool read(const Entry& entry, std::span<std::byte> file) const;
  bool remove(const Entry& entry) const;

  // One thread at a time may call these. The first says whether the entry is there, and the second
  // fails if the disk does, or if only entries that outrank this one could make room.
  bool renew(const Entry& entry, int64_t bytes, Stamp stamp) const;
  bool write(const Entry& entry, std::span<const std::byte> file, Stamp stamp);

 private:
  using Rank = std::tuple<Stamp, int, int>;  // The lowest leaves first.

  static Rank rank_of(const Entry& entry, Stamp stamp);
  void claim() const;
  bool lock(int usage);
  bool reserve(int usage, int64_t bytes, const Rank& rank);
  int64_t limit(int64_t used) const;
  int64_t make_room(int64_t bytes, const Rank& rank) const;

  std::filesystem::path path_;
  int64_t most_bytes_;
  bool has_counted_ = false;
  bool is_locked_out_ = false;
  Rank refused_;  // The last entry that found no room.
};

}  // namespace abyssal::disk
