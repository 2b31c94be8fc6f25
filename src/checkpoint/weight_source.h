#pragma once

#include <memory>
#include <vector>

#include "checkpoint/stored_rows.h"
#include "checkpoint/weight_spec.h"
#include "core/read_buffer.h"
#include "formats/coded_block.h"

namespace abyssal {

struct Encoding {
  WeightFormat format = WeightFormat::kF32;
  int block_rows = 1;  // The weights that share a scale, in formats that have them.
  int block_columns = 1;

  bool operator==(const Encoding&) const = default;
};

// One tensor of a source. Threads may read at once, each through a buffer of its own.
class TensorReader {
 public:
  explicit TensorReader(const Encoding& encoding) : encoding_(encoding) {}
  virtual ~TensorReader() = default;

  const Encoding& encoding() const { return encoding_; }

  // In the file, without any scales that lie apart.
  virtual int64_t row_bytes() const { return 0; }
  // Brings the rows into the buffer all at once, for the calls below.
  virtual void fetch(ReadBuffer& /*buffer*/, int /*first_row*/, int /*rows*/) const {}

  // Fills [rows, columns] of `codes` and, if the format has scales, each code's own in `scales`.
  // Keeping the two apart lets a tensor be sliced or transposed and still be packed exactly.
  virtual void read(ReadBuffer& buffer, int first_row, int rows, float* codes,
                    float* scales) const = 0;

  // A source that keeps integers in blocks of 32 hands them over as they are. Its read() gives
  // whole values, with scales of 1.
  virtual bool has_blocks() const { return false; }
  virtual std::vector<CodedBlock> read_blocks(ReadBuffer& /*buffer*/, int /*first_row*/,
                                              int /*rows*/) const {
    return {};
  }

  // The quick way, for 16 rows that keep their format, and columns in whole blocks. False leaves
  // the panel to the calls above.
  virtual bool read_panel(ReadBuffer& /*buffer*/, int /*first_row*/, int /*first_column*/,
                          const MatrixLayout& /*layout*/, std::byte* /*panel*/) const {
    return false;
  }

 private:
  Encoding encoding_;
};

class WeightSource {
 public:
  virtual ~WeightSource() = default;

  // Checks that the tensor is there, with that shape and a known type, without reading its values.
  virtual std::unique_ptr<TensorReader> open(const Part& part, Role role) = 0;
  // The same, for Role::kLookup.
  virtual std::unique_ptr<RowReader> open_rows(const Part& part) = 0;

  // Changes when the files opened so far do.
  virtual std::string fingerprint() const = 0;
  virtual std::vector<const File*> files() const { return {}; }  // Those same files.
};

}  // namespace abyssal
