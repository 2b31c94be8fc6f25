#pragma once

#include "core/error.h"

namespace abyssal {

// The files are sound, but lack a tensor that the config implies, or have it in another shape
// or in a type that we don't run.
class TensorMismatch : public Error {
 public:
  template <typename... Parts>
  explicit TensorMismatch(const std::string& first, const Parts&... parts)
      : Error(concat(first, parts...)) {}
};

}  // namespace abyssal
