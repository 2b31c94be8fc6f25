#pragma once

#include <vector>

#include "backend/batch.h"
#include "backend/cuda/kernels/operand.h"
#include "backend/cuda/uploader.h"

namespace abyssal::cuda {

// The prepared batch, in fixed buffers on the device.
class DeviceBatch {
 public:
  DeviceBatch(const Card& device, Uploader& uploader) : device_(device), uploader_(uploader) {}

  void reserve(int rows);
  // Returns whether the buffers had to move, which outdates every graph.
  bool upload(const Batch& batch);
  // Device::pad.
  int pad();

  const Batch& host() const { return *batch_; }
  // Padding goes with the last segment.
  Rows rows(SegmentRange range) const;
  Rows all_rows() const { return rows({0, static_cast<int>(batch_->segments.size())}); }
  int first_row(SegmentRange range) const { return batch_->segments[range.first].first_row; }
  // On the device, how many rows are no padding. Null if the batch is not padded.
  const int32_t* live_rows() const;

 private:
  int padded_size() const;

  const Card& device_;
  Uploader& uploader_;
  const Batch* batch_ = nullptr;
  bool padded_ = false;
  int most_rows_ = 0;
  int64_t table_room_ = 0;
  std::vector<int32_t> words_;  // [live rows | rows | page tables].
  Memory memory_;
};

}  // namespace abyssal::cuda
