#pragma once

#include "backend/holdings.h"

namespace abyssal {

class HostMatrix final : public Matrix {
 public:
  explicit HostMatrix(const PackedMatrix& packed) : packed_(packed) {}
  const MatrixLayout& layout() const override { return packed_.layout; }
  const PackedMatrix& packed() const { return packed_; }

 private:
  PackedMatrix packed_;
};

inline const PackedMatrix& host(const Matrix& matrix) {
  return static_cast<const HostMatrix&>(matrix).packed();
}

}  // namespace abyssal
