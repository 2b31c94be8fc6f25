#pragma once

#include "abyssal/ranks.h"
#include "backend/backend.h"

namespace abyssal {

// Makes back ends that the library doesn't contain.
class DevicePlugin {
 public:
  virtual ~DevicePlugin() = default;

  virtual std::unique_ptr<Backend> make_backend(int threads, const Seat& seat) = 0;
  // Otherwise each engine first holds it to the reference.
  virtual bool trusted() const = 0;
};

}  // namespace abyssal
