#include "weights/converter.h"

#include <algorithm>

#include "core/checksum.h"
#include "core/error.h"
#include "core/memory.h"
#include "weights/checksums.h"
#include "weights/converted.h"
#include "weights/pack.h"
#include "weights/parallel_loader.h"
#include "weights/row_table.h"

namespace abyssal {
namespace {

namespace fs = std::filesystem;

// What an interruption can cost, against the time spent waiting for the disk.
constexpr int64_t kSaveEveryBytes = int64_t{256} << 20;

// A table passes through memory in slabs of so many rows, which are then whole pieces.
constexpr int kSlabRows = kPieceBytes;

int64_t slab_bytes(const PlannedWeight& weight) {
  if (!weight.row_type) return weight.bytes();
  return std::min(weight.bytes(), kSlabRows * sealed_bytes(*weight.row_type));
}

// Ends a partial file. All before it comes in multiples of 64 bytes, so the size tells if it is
// there.
struct Bookmark {
  uint64_t job = 0;  // A hash of the source and the plan.
  int64_t bytes_done = 0;
};

class PartialFile {
 public:
  PartialFile(const fs::path& path, const std::string& header, const WeightPlan& plan, uint64_t job)
      : file_(path, File::Mode::kUpdate),
        front_(header + std::string(checksums_bytes(plan), '\0')),
        next_checksum_(std::ssize(header)),
        data_offset_(std::ssize(front_)),
        end_(data_offset_ + plan.bytes) {
    require(file_.try_lock(), "another conversion is writing ", file_.name());
    const int64_t size = end_ + int64_t{sizeof saved_};
    if (file_.size() % 64 == sizeof saved_)
      file_.read(file_.size() - int64_t{sizeof saved_},
                 std::as_writable_bytes(std::span(&saved_, 1)));
    if (saved_.job == job) return;
    require(saved_.bytes_done == 0, file_.name(),
            " is the unfinished conversion of another model or format: repeat that command, or "
            "delete the folder");

    saved_ = {job, 0};
    file_.truncate(0);
    try {
      std::error_code unknown;
      const uintmax_t room = fs::space(path, unknown).available;
      require(static_cast<uintmax_t>(size) <= room, "the disk has too little space for ",
              file_.name(), ": it needs ", format_bytes(size), " and ",
              format_bytes(static_cast<int64_t>(room)), " is free");
      file_.reserve(size);
    } catch (const Error&) {
      file_.truncate(0);  // Hands back whatever part of the space was granted.
      throw;
    }
  }

  int64_t bytes_saved() const { return saved_.bytes_done; }

  // Each weight or slab in turn is either kept or written.

  // Whether an earlier run left it whole. `room` is for its bytes.
  bool keep(int64_t offset, std::span<std::byte> room, ThreadPool& pool) {
    if (offset + std::ssize(room) > saved_.bytes_done) return false;
    file_.read(data_offset_ + offset, room);
    const std::vector<uint64_t> found = checksums_of(room, pool);
    std::vector<uint64_t> written(found.size());
    file_.read(next_checksum_, std::as_writable_bytes(std::span(written)));
    if (found == written) add_checksums(found);
    return found == written;
  }

  void write(int64_t offset, std::span<const std::byte> bytes, ThreadPool& pool) {
    const std::vector<uint64_t> checksums = checksums_of(bytes, pool);
    file_.write(data_offset_ + offset, bytes);
    file_.write(next_checksum_, std::as_bytes(std::span(checksums)));
    add_checksums(checksums);
  }

  // The data reaches the disk before the bookmark that vouches for it.
  void save(int64_t bytes_done) {
    file_.sync();
    saved_.bytes_done = std::max(saved_.bytes_done, bytes_done);
    file_.write(end_, std::as_bytes(std::span(&saved_, 1)));
  }

  void finish(const fs::path& name) {
    seal_checksums(front_);
    file_.write(0, std::as_bytes(std::span(front_)));
    save(end_ - data_offset_);
    file_.truncate(end_);
    file_.sync();
    std::error_code error;
    fs::rename(file_.path(), name, error);
    require(!error, "cannot rename ", file_.name(), ": ", error.message());
  }

 private:
  void add_checksums(std::span<const uint64_t> checksums) {
    std::memcpy(&front_[next_checksum_], checksums.data(), checksums.size_bytes());
    next_checksum_ += static_cast<int64_t>(checksums.size_bytes());
  }

  File file_;
  std::string front_;  // The header and the checksums. It is written whole at the end.
  int64_t next_checksum_;
  int64_t data_offset_;
  int64_t end_;
  Bookmark saved_;
};

void claim_folder(const fs::path& folder) {
  const std::string name = quote(folder.string());
  require(!is_present(folder / kConvertedFile), name, " already holds a converted model");
  std::error_code error;
  fs::create_directories(folder, error);
  require(!error, "cannot create the folder ", name, ": ", error.message());
  require(is_present(folder / kPartialFile) || fs::is_empty(folder, error), name,
          " is not empty: convert into a new or empty folder");
}

void write_whole(const fs::path& path, const std::string& contents) {
  File file(path, File::Mode::kUpdate);
  file.truncate(0);
  file.write(0, std::as_bytes(std::span(contents)));
  file.sync();
}

}  // namespace

void write_converted(const fs::path& folder, const WeightPlan& plan, WeightSource& source,
                     const std::map<std::string, std::string>& side_files, int threads,
                     const Progress& progress) {
  claim_folder(folder);
  const std::string header = converted_header(plan);
  const uint64_t job = checksum(header + source.fingerprint() + side_files.at("config.json"));
  PartialFile partial(folder / kPartialFile, header, plan, job);

  ParallelLoader loader(packing_from(source), threads, ReadBuffer::Way::kCached);
  ThreadPool& pool = loader.pool();
  const Mapping packed(slab_bytes(std::ranges::max(plan.weights, {}, slab_bytes)));
  const auto add = [&](const PlannedWeight& weight, int64_t start) {
    const std::span bytes(packed.data(), std::min(slab_bytes(weight), weight.bytes() - start));
    const int64_t done = weight.offset + start + std::ssize(bytes);
    if (!partial.keep(weight.offset + start, bytes, pool)) {
      if (weight.row_type) {
        const RowTable table(weight, source);
        const auto first = static_cast<int>(start / table.row_bytes());
        std::ranges::fill(bytes.last(64), std::byte{0});  // Any padding.
        table.copy({first, std::min(kSlabRows, table.rows() - first)}, bytes.data(), pool);
      } else {
        loader.load(weight, bytes.data());
      }
      partial.write(weight.offset + start, bytes, pool);
    }
    if (done - partial.bytes_saved() >= std::min(kSaveEveryBytes, plan.bytes / 8))
      partial.save(done);
    try {
      if (progress) progress(std::max(done, partial.bytes_saved()), plan.bytes);
    } catch (...) {
      partial.save(done);
      throw;
    }
  };
  for (const PlannedWeight& weight : plan.weights) {
    for (int64_t start = 0; start < weight.bytes(); start += slab_bytes(weight)) add(weight, start);
  }
  for (const auto& [name, contents] : side_files) write_whole(folder / name, contents);
  partial.finish(folder / kConvertedFile);
}

}  // namespace abyssal
