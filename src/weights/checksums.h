// A converted file has a checksum for each piece of each weight. Threads can then share a large
// weight, and a rank need read little more than its shard.
#pragma once

#include <atomic>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/safetensors.h"
#include "core/numbers.h"
#include "core/read_buffer.h"
#include "core/thread_pool.h"

namespace abyssal {

constexpr int64_t kPieceBytes = 256 << 10;
// It lies first, and has the checksums in the order of the file. Its last 8 bytes are the checksum
// of all that comes before them.
constexpr const char* kChecksumsTensor = "checksums";

constexpr int64_t pieces_in(int64_t weight_bytes) { return ceil_div(weight_bytes, kPieceBytes); }
// Padded, so that the weights start on a page.
constexpr int64_t checksums_bytes(int64_t pieces) { return round_up(8 * (pieces + 1), 4096); }

std::vector<uint64_t> checksums_of(std::span<const std::byte> weight, ThreadPool& pool);
// Fills in the last 8 of the bytes that come before the weights.
void seal_checksums(std::string& front);

// Reads a file's weights, and throws an error that names the tensor if they are damaged. Threads
// may do so at once.
class CheckedFile {
 public:
  struct Piece {
    int64_t offset;
    int64_t bytes;
    int64_t index;
    const std::string* tensor;
  };

  // Checks the header. The file must outlive this.
  explicit CheckedFile(const Safetensors& file);

  // Those that overlap a range, which must lie within one tensor.
  std::vector<Piece> pieces_over(int64_t offset, int64_t bytes) const;
  // A file without checksums is held to what was first seen in it.
  bool is_sound(const Piece& piece, const std::byte* contents) const;
  void check(const Piece& piece, const std::byte* contents) const;
  // A range within one tensor. It reads and checks all of each piece that the range meets.
  const std::byte* read(ReadBuffer& buffer, int64_t offset, int64_t bytes) const;

 private:
  void read_checksums(const TensorEntry& table);

  const File& file_;
  bool has_checksums_;
  std::vector<Piece> tensors_;  // By offset, each with the index of its first piece.
  mutable std::vector<uint64_t> checksums_;
  mutable std::vector<std::atomic<bool>> was_read_;
};

}  // namespace abyssal
