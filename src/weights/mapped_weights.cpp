#include "weights/mapped_weights.h"

#include <algorithm>

#include "core/error.h"
#include "core/numa.h"

namespace abyssal {
namespace {

// Long runs let the disk read ahead.
constexpr int64_t kMostPiecesInTask = (32 << 20) / kPieceBytes;

}  // namespace

MappedWeights::MappedWeights(std::shared_ptr<const Safetensors> file, int threads)
    : file_(std::move(file)),
      checked_(*file_),
      mapping_(file_->file()),
      threads_(threads),
      status_time_(file_->file().when_opened().status_time) {}

void MappedWeights::check(std::span<const Piece> pieces, ThreadPool& pool) const {
  const int64_t count = std::ssize(pieces);
  const int64_t step = std::clamp<int64_t>(count / (2L * pool.size()), 1, kMostPiecesInTask);
  const NodeSet nodes = nodes_to_interleave();
  pool.run(static_cast<int>(ceil_div(count, step)), [&](int task, int) {
    const InterleavedReads placement(nodes);
    for (const Piece& piece : pieces.subspan(task * step, std::min(step, count - task * step)))
      checked_.check(piece, mapping_.data() + piece.offset);
  });
}

void MappedWeights::keep(std::span<const PlannedWeight* const> weights, ThreadPool& pool,
                         const std::function<void(int64_t)>& advance) {
  int64_t total = 0;
  for (const PlannedWeight* weight : weights) {
    const auto pieces = checked_.pieces_over(weight->shard.whole_offset, weight->bytes());
    kept_.insert(kept_.end(), pieces.begin(), pieces.end());
    total += weight->bytes();
  }
  file_->file().announce_mapped(total);
  for (std::span left(kept_); !left.empty();) {
    const std::span round =
        left.first(std::min<size_t>(2L * pool.size() * kMostPiecesInTask, left.size()));
    check(round, pool);
    int64_t bytes = 0;
    for (const Piece& piece : round) bytes += piece.bytes;
    advance(bytes);
    left = left.subspan(round.size());
  }
}

void MappedWeights::borrow(const PlannedWeight& weight, ThreadPool& pool) const {
  check(checked_.pieces_over(weight.shard.whole_offset, weight.bytes()), pool);
}

void MappedWeights::let_go(const PlannedWeight& weight) const {
  mapping_.let_go(weight.shard.whole_offset, weight.bytes());
}

std::string MappedWeights::failure() const {
  const File& file = file_->file();
  if (file.has_changed()) has_changed_ = true;
  if (!has_changed_ && !mapping_.is_lost()) return "";
  return concat(file.name(), has_changed_ ? " was changed" : " could not be read",
                " while it was in use: load the model again",
                has_changed_ ? ", and next time rename a new file over it" : "");
}

void MappedWeights::require_unchanged() {
  // A write whose time was put back, as by `cp -p`, looks like a rename. Only the contents tell.
  const int64_t status_time = file_->file().stamp().status_time;
  if (status_time != status_time_ && failure().empty()) {
    ThreadPool(threads_).run(static_cast<int>(kept_.size()), [&](int index, int) {
      const Piece& piece = kept_[index];
      if (!checked_.is_sound(piece, mapping_.data() + piece.offset)) has_changed_ = true;
    });
    status_time_ = status_time;
  }
  if (const std::string reason = failure(); !reason.empty()) fail(reason);
}

}  // namespace abyssal
