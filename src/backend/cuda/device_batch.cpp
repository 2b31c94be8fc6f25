#include "backend/cuda/device_batch.h"

#include <algorithm>
#include <cstring>

#include "core/error.h"

namespace abyssal::cuda {
namespace {

constexpr int64_t kRowWords = sizeof(Row) / sizeof(int32_t);
constexpr int kMostReplayedRows = 256;  // Beyond, launches cost little beside the work.

}  // namespace

void DeviceBatch::reserve(int rows) {
  most_rows_ = rows;
  table_room_ = -1;
}

// Products take rows 8 at a time.
int DeviceBatch::padded_size() const {
  const int rows = batch_->rows();
  const int size =
      rows < 8 ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows))) : round_up(rows, 8);
  return std::min(size, most_rows_);
}

bool DeviceBatch::upload(const Batch& batch) {
  require(batch.rows() <= most_rows_, "internal error: a batch is over the GPU's capacity");
  batch_ = &batch;
  padded_ = false;
  const int64_t tables_at = 1 + most_rows_ * kRowWords;
  words_.resize(tables_at);
  words_[0] = batch.rows();
  const auto put = [&](int row, const Row& value) {
    std::memcpy(&words_[1 + row * kRowWords], &value, sizeof value);
  };
  for (const Segment& segment : batch.segments) {
    const auto table = static_cast<int32_t>(std::ssize(words_) - tables_at);
    const auto used = segment.pages.first(ceil_div(segment.length(), kPageTokens));
    words_.insert(words_.end(), used.begin(), used.end());
    for (int i = 0; i < segment.rows; ++i)
      put(segment.first_row + i, {segment.cached + i + 1, 0, table, i, segment.rows - i});
  }
  for (int row = batch.rows(); row < padded_size(); ++row) put(row, {});

  const bool moves = std::ssize(words_) - tables_at > table_room_;
  if (moves) {
    table_room_ = std::max<int64_t>(4 * (std::ssize(words_) - tables_at), 1 << 12);
    memory_ = allocate_on(device_, (tables_at + table_room_) * 4);
  }
  uploader_.upload(std::as_bytes(std::span(words_)), memory_.get());
  return moves;
}

int DeviceBatch::pad() {
  padded_ = batch_->rows() <= kMostReplayedRows;
  return padded_ ? padded_size() : 0;
}

Rows DeviceBatch::rows(SegmentRange range) const {
  if (range.count == 0) return {};
  const std::span segments = std::span(batch_->segments).subspan(range.first, range.count);
  int end = segments.back().first_row + segments.back().rows;
  if (padded_ && end == batch_->rows()) end = padded_size();
  const auto* all = reinterpret_cast<const Row*>(memory_.get() + sizeof(int32_t));
  return {all + first_row(range), end - first_row(range),
          std::ranges::max(segments, {}, &Segment::rows).rows,
          reinterpret_cast<const int32_t*>(all + most_rows_)};
}

const int32_t* DeviceBatch::live_rows() const {
  return padded_ ? reinterpret_cast<const int32_t*>(memory_.get()) : nullptr;
}

}  // namespace abyssal::cuda
