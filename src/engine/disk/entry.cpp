#include "engine/disk/entry.h"

#include <sys/mman.h>
#include <unistd.h>

#include <bit>
#include <cstring>

#include "core/checksum.h"
#include "core/error.h"
#include "core/file.h"
#include "load/disk_cache_memory.h"

namespace abyssal::disk {
namespace {

constexpr size_t kIndexDigits = 6;

struct Header {
  std::array<char, 8> magic = {'a', 'b', 'y', 's', 's', 'a', 'l', 'P'};
  uint32_t version = kFormatVersion;
  uint32_t kind = 0;
  int64_t bytes = 0;
  uint64_t checksum = 0;
  Digest key = {};

  bool operator==(const Header&) const = default;
};
static_assert(sizeof(Header) == 64 && std::endian::native == std::endian::little);

Header header_for(const Entry& entry, const std::byte* file, int64_t bytes) {
  return {.kind = static_cast<uint32_t>(entry.kind),
          .bytes = bytes,
          .checksum = checksum(std::span(file + sizeof(Header), bytes)),
          .key = entry.key};
}

std::string_view ending_of(Kind kind) { return kind == Kind::kPage ? ".page" : ".window"; }

// One call takes much less time than a fault for each 4 KiB. Linux has it from 5.14 on.
void populate([[maybe_unused]] std::span<std::byte> memory) {
#ifdef MADV_POPULATE_WRITE
  const size_t before = reinterpret_cast<uintptr_t>(memory.data()) % sysconf(_SC_PAGESIZE);
  madvise(memory.data() - before, before + memory.size(), MADV_POPULATE_WRITE);
#endif
}

}  // namespace

Mapping entry_buffer(int64_t file_bytes) {
  return Mapping(entry_buffer_bytes(file_bytes), Mapping::Pages::kHuge, Mapping::Readers::kOneEach);
}

std::string Entry::file_name() const {
  const std::string number = std::to_string(index);
  return std::string(kIndexDigits - number.size(), '0') + number + '-' + to_hex(key) +
         std::string(ending_of(kind));
}

std::optional<Entry> Entry::named(std::string_view file_name) {
  constexpr size_t kStem = kIndexDigits + 1 + 2 * sizeof(Digest);
  if (file_name.find_first_not_of("0123456789") != kIndexDigits || file_name[kIndexDigits] != '-' ||
      file_name.find_first_not_of("0123456789abcdef", kIndexDigits + 1) != kStem)
    return {};
  for (const Kind kind : {Kind::kPage, Kind::kWindow}) {
    if (file_name.substr(kStem) == ending_of(kind))
      return Entry{kind, std::stoi(std::string(file_name.substr(0, kIndexDigits)))};
  }
  return {};
}

EntryCodec::EntryCodec(std::span<KvCache* const> caches) {
  for (KvCache* cache : caches) {
    require(!cache->page(0).empty(), "internal error: a KV cache is not in RAM");
    Group& own = cache->spec().window > 0 ? sliding_ : lasting_;
    own.caches.push_back(cache);
    own.bytes += std::ssize(cache->page(0));
  }
}

int64_t EntryCodec::file_bytes(Kind kind) const {
  return round_up(int64_t{sizeof(Header)} + group(kind).bytes, kDiskBlockBytes);
}

void EntryCodec::pack(Kind kind, PageId page, std::byte* file) const {
  file += sizeof(Header);
  for (KvCache* cache : group(kind).caches) {
    const std::span<const std::byte> records = cache->page(page);
    std::memcpy(file, records.data(), records.size());
    file += records.size();
  }
}

void EntryCodec::seal(const Entry& entry, std::byte* file) const {
  const Header header = header_for(entry, file, group(entry.kind).bytes);
  std::memcpy(file, &header, sizeof header);
  std::fill(file + sizeof header + header.bytes, file + file_bytes(entry.kind), std::byte{0});
}

bool EntryCodec::is_sound(const Entry& entry, const std::byte* file) const {
  Header found;
  std::memcpy(&found, file, sizeof found);
  return found == header_for(entry, file, group(entry.kind).bytes);
}

// Fresh memory comes slower than a fast disk reads, but for huge pages. They waste nothing where
// they lie inside a run of consecutive pages.
void EntryCodec::prepare(std::span<const PageId> pages) const {
  for (size_t first = 0, end = 0; first < pages.size(); first = end) {
    for (++end; end < pages.size() && pages[end] == pages[end - 1] + 1;) ++end;
    for (KvCache* cache : lasting_.caches) {
      const std::span<std::byte> start = cache->page(pages[first]);
      const size_t bytes = start.size() * (end - first);
      const size_t before = -reinterpret_cast<uintptr_t>(start.data()) % kHugePageBytes;
      if (bytes >= before + kHugePageBytes)
        madvise(start.data() + before, (bytes - before) / kHugePageBytes * kHugePageBytes,
                MADV_HUGEPAGE);
    }
  }
}

void EntryCodec::unpack(Kind kind, const std::byte* file, PageId page) const {
  file += sizeof(Header);
  for (KvCache* cache : group(kind).caches) {
    const std::span<std::byte> records = cache->page(page);
    populate(records);
    std::memcpy(records.data(), file, records.size());
    file += records.size();
  }
}

}  // namespace abyssal::disk
