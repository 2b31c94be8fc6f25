#pragma once

#include <functional>
#include <memory>

#include "core/mapped_file.h"
#include "weights/checksums.h"
#include "weights/weight_plan.h"

namespace abyssal {

// A converted file's weights, used where they lie. Whoever writes to the file changes them, so no
// result that comes from them counts until require_unchanged() has passed.
class MappedWeights {
 public:
  MappedWeights(std::shared_ptr<const Safetensors> file, int threads);

  const CheckedFile& file() const { return checked_; }
  const std::byte* bytes_of(const PlannedWeight& weight) const {
    return mapping_.data() + weight.shard.whole_offset;
  }

  // Brings weights into memory, and checks them. `advance` is told of each so many bytes.
  void keep(std::span<const PlannedWeight* const> weights, ThreadPool& pool,
            const std::function<void(int64_t)>& advance);
  // The same for one that is needed only until let_go().
  void borrow(const PlannedWeight& weight, ThreadPool& pool) const;
  void let_go(const PlannedWeight& weight) const;

  // Why the weights can no longer be trusted, or nothing. Any thread may ask, at any time.
  std::string failure() const;
  // Usually as cheap. For the thread that uses the weights.
  void require_unchanged();

 private:
  using Piece = CheckedFile::Piece;

  void check(std::span<const Piece> pieces, ThreadPool& pool) const;

  std::shared_ptr<const Safetensors> file_;
  CheckedFile checked_;
  MappedFile mapping_;
  int threads_;
  std::vector<Piece> kept_;
  int64_t status_time_;  // The file's, when those were last checked.
  mutable std::atomic<bool> has_changed_ = false;
};

}  // namespace abyssal
