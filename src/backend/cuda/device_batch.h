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
  // From the next upload on, there are also rows for caches that see keys as this one does.
  void serve(const RecordSpec& spec);
  // Returns whether the buffers had to move, which outdates every graph.
  bool upload(const Batch& batch);
  // Device::pad.
  int pad();

  const Batch& host() const { return *batch_; }
  // As a cache sees them: keys count its records. Padding goes with the last segment.
  Rows rows(SegmentRange range, const RecordSpec& spec = {}) const;
  Rows all_rows(const RecordSpec& spec = {}) const {
    return rows({0, static_cast<int>(batch_->segments.size())}, spec);
  }
  int first_row(SegmentRange range) const { return batch_->segments[range.first].first_row; }
  // On the device, how many rows are no padding. Null if the batch is not padded.
  const int32_t* live_rows() const;

 private:
  struct Sight {
    static Sight of(const RecordSpec& spec) {
      return {spec.ratio, spec.window, spec.bidirectional};
    }

    int ratio = 1;
    int window = 0;
    bool bidirectional = false;

    bool operator==(const Sight&) const = default;
  };

  int padded_size() const;
  // In words. It depends only on the padded size, as a graph's addresses must.
  int64_t place_of(int64_t sight, int row = 0) const;
  void put_segment(size_t index);

  const Card& device_;
  Uploader& uploader_;
  const Batch* batch_ = nullptr;
  bool padded_ = false;
  int most_rows_ = 0;
  int64_t room_ = 0;  // In words.
  std::vector<Sight> sights_ = {{}};
  std::vector<int32_t> words_;  // [live rows | each sight's rows | page tables].
  Memory memory_;
};

}  // namespace abyssal::cuda
