#pragma once

#include <memory>

#include "checkpoint/weight_spec.h"
#include "core/formats.h"

namespace abyssal {

struct Encoding {
  WeightFormat format = WeightFormat::kF32;
  int block_rows = 1;  // The weights that share a scale, in formats that have them.
  int block_columns = 1;
};

// One tensor of a source. Threads may read at once.
class TensorReader {
 public:
  explicit TensorReader(const Encoding& encoding) : encoding_(encoding) {}
  virtual ~TensorReader() = default;

  const Encoding& encoding() const { return encoding_; }

  // Fills [rows, columns] of `codes` and, if the format has scales, each code's own in `scales`.
  // Keeping the two apart lets a tensor be sliced or transposed and still be packed exactly.
  virtual void read(int first_row, int rows, float* codes, float* scales) const = 0;

 private:
  Encoding encoding_;
};

class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Checks that the tensor is there, with that shape and a known type, without reading its values.
  virtual std::unique_ptr<TensorReader> open(const Part& part, Role role) = 0;

  // Changes when the files opened so far do.
  virtual std::string fingerprint() const = 0;
};

}  // namespace abyssal
