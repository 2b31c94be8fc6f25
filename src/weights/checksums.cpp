#include "weights/checksums.h"

#include <algorithm>

#include "core/checksum.h"
#include "core/error.h"
#include "weights/converted.h"

namespace abyssal {
namespace {

constexpr const char* kAdviceOnDamage = ": copy or convert the model again";

uint64_t seal_of(std::string_view front) { return checksum(front.substr(0, front.size() - 8)); }

}  // namespace

std::vector<uint64_t> checksums_of(std::span<const std::byte> weight, ThreadPool& pool) {
  std::vector<uint64_t> all(pieces_in(std::ssize(weight)));
  pool.run(static_cast<int>(all.size()), [&](int piece, int) {
    const std::span rest = weight.subspan(piece * kPieceBytes);
    all[piece] = checksum(rest.first(std::min<size_t>(kPieceBytes, rest.size())));
  });
  return all;
}

void seal_checksums(std::string& front) {
  store(reinterpret_cast<std::byte*>(&front[front.size() - 8]), 0, seal_of(front));
}

CheckedFile::CheckedFile(const Safetensors& file)
    : file_(file.file()), has_checksums_(has_checksums(file)) {
  for (const auto& [name, entry] : file.tensors()) {
    if (name != kChecksumsTensor && entry.bytes > 0)
      tensors_.push_back({entry.offset, entry.bytes, 0, &name});
  }
  std::ranges::sort(tensors_, {}, &Piece::offset);
  int64_t pieces = 0;
  for (int64_t end = 0; Piece & tensor : tensors_) {
    require(tensor.offset >= end, "the header of ", file_.name(), " is damaged at tensor ",
            quote(*tensor.tensor), kAdviceOnDamage);
    end = tensor.offset + tensor.bytes;
    tensor.index = pieces;
    pieces += pieces_in(tensor.bytes);
  }
  checksums_.resize(pieces);
  was_read_ = std::vector<std::atomic<bool>>(pieces);
  if (has_checksums_) read_checksums(file.tensor(kChecksumsTensor));
}

void CheckedFile::read_checksums(const TensorEntry& table) {
  const auto require_sound = [&](bool condition) {
    require(condition, "the header of ", file_.name(), " is damaged", kAdviceOnDamage);
  };
  require_sound(table.bytes == checksums_bytes(std::ssize(checksums_)) && !tensors_.empty() &&
                table.offset + table.bytes == tensors_[0].offset);
  const std::string front = file_.read_text(0, tensors_[0].offset);
  const auto* bytes = reinterpret_cast<const std::byte*>(front.data());
  require_sound(load<uint64_t>(bytes + front.size() - 8) == seal_of(front));
  std::memcpy(checksums_.data(), bytes + table.offset, 8 * checksums_.size());
}

std::vector<CheckedFile::Piece> CheckedFile::pieces_over(int64_t offset, int64_t bytes) const {
  const Piece& whole = *(std::ranges::upper_bound(tensors_, offset, {}, &Piece::offset) - 1);
  const int64_t end = std::min(offset + bytes - whole.offset, whole.bytes);
  std::vector<Piece> pieces;
  for (int64_t i = (offset - whole.offset) / kPieceBytes; i * kPieceBytes < end; ++i) {
    pieces.push_back({whole.offset + i * kPieceBytes,
                      std::min(kPieceBytes, whole.bytes - i * kPieceBytes), whole.index + i,
                      whole.tensor});
  }
  return pieces;
}

bool CheckedFile::is_sound(const Piece& piece, const std::byte* contents) const {
  const uint64_t found = checksum({contents, static_cast<size_t>(piece.bytes)});
  if (!has_checksums_ && !was_read_[piece.index].exchange(true)) checksums_[piece.index] = found;
  return found == checksums_[piece.index];
}

void CheckedFile::check(const Piece& piece, const std::byte* contents) const {
  if (is_sound(piece, contents)) return;
  file_.require_unchanged();
  fail("tensor ", quote(*piece.tensor), " in ", file_.name(), " is damaged, as its checksum shows",
       kAdviceOnDamage);
}

const std::byte* CheckedFile::read(ReadBuffer& buffer, int64_t offset, int64_t bytes) const {
  if (!has_checksums_) return buffer.read(file_, offset, bytes);
  const std::vector<Piece> pieces = pieces_over(offset, bytes);
  const int64_t start = pieces.front().offset;
  const std::byte* contents =
      buffer.read(file_, start, pieces.back().offset + pieces.back().bytes - start);
  for (const Piece& piece : pieces) check(piece, contents + (piece.offset - start));
  return contents + (offset - start);
}

}  // namespace abyssal
