#pragma once

#include <span>

#include "core/thread_pool.h"
#include "weights/weight_plan.h"

namespace abyssal {

// A weight of Role::kLookup, in its file or in RAM. Threads may read at once.
class RowTable {
 public:
  // Both must outlive it.
  RowTable(const PlannedWeight& weight, WeightSource& source);
  RowTable(const PlannedWeight& weight, const File& converted);

  int rows() const { return rows_; }
  int columns() const { return reader_->type().columns(); }
  int64_t row_bytes() const { return sealed_bytes(reader_->type()); }

  // Those rows with their checksums, end to end.
  void copy(Range rows, std::byte* out, ThreadPool& pool) const;
  // From now on it reads from a copy of all rows there, and needs no file.
  void move_to(const std::byte* memory) { memory_ = memory; }

  // The values of those rows, end to end.
  void look_up(std::span<const int32_t> rows, float* out) const;

 private:
  uint32_t seal_of(int row, const std::byte* bytes) const;

  std::string name_;  // For messages.
  int rows_;
  bool is_sealed_;  // As the reader gives them.
  std::unique_ptr<RowReader> reader_;
  const std::byte* memory_ = nullptr;
};

}  // namespace abyssal
