// What a device holds in its own memory and layout. Only its maker may be given such a thing.
#pragma once

#include <cmath>
#include <memory>
#include <span>

#include "backend/specs.h"
#include "formats/packed_matrix.h"

namespace abyssal {

class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual void* data() const = 0;
};

class Matrix {
 public:
  virtual ~Matrix() = default;
  virtual const MatrixLayout& layout() const = 0;
};

// Pages of records, for one layer.
class KvCache {
 public:
  explicit KvCache(const RecordSpec& spec) : spec_(spec) {}
  virtual ~KvCache() = default;

  const RecordSpec& spec() const { return spec_; }
  // All the bytes of a page, if they lie in the host's RAM.
  virtual std::span<std::byte> page(int /*number*/) { return {}; }

 private:
  RecordSpec spec_;
};

// down(silu(min(gate x, limit)) * clamp(up x, -limit, limit)).
struct Mlp {
  std::unique_ptr<Matrix> gate;
  std::unique_ptr<Matrix> up;
  std::unique_ptr<Matrix> down;
  float limit = INFINITY;
};

}  // namespace abyssal
