#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <span>

namespace abyssal {

// One layer's routed experts, which stay on disk until they are chosen. They are counted as in
// ExpertWork::routed. Nothing here throws: a failed read makes the rest of the pass void, and
// whoever ends the pass reports it.
class ExpertSource {
 public:
  using Weights = std::array<const std::byte*, 3>;  // Packed: gate, up and down.

  virtual ~ExpertSource() = default;

  // These may be wanted next, the likeliest first. They are read while the disk has nothing to do.
  virtual void guess(std::span<const int> experts) = 0;
  // Starts the layer's turn, with how many of the batch's `rows` chose each expert.
  virtual void want(std::span<const int> choices, int rows) = 0;
  // Keeps a wanted expert in RAM until release(), and starts to read it if need be. False: others
  // must be released first, or reads must end.
  virtual bool hold(int expert) = 0;
  virtual std::optional<Weights> find(int expert) = 0;  // Of a held one, once it has been read.
  virtual void release(int expert) = 0;
  // Returns when a read has ended since the last call.
  virtual void wait() = 0;
  virtual bool has_failed() const = 0;
};

}  // namespace abyssal
