#pragma once

#include <stdexcept>

namespace abyssal {

/// What bad input throws: one line that names the cause. An engine that threw it is still usable.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace abyssal
