#pragma once

#include <functional>
#include <optional>

#include "backend/backend.h"

namespace abyssal {

// One row of logits, which comes to the host only if somebody looks at it.
class Logits {
 public:
  Logits(Backend& backend, const float* row, std::span<float> room, std::optional<Token> drawn)
      : backend_(backend), row_(row), room_(room), drawn_(drawn) {}

  // If the device has sampled the row, which it does only with finite logits.
  std::optional<Token> drawn() const { return drawn_; }

  std::span<const float> values() {
    if (row_ != nullptr) backend_.download(row_, std::as_writable_bytes(room_));
    row_ = nullptr;
    return room_;
  }

 private:
  Backend& backend_;
  const float* row_;
  std::span<float> room_;
  std::optional<Token> drawn_;
};

// Who reads the logits of some rows. Both are given the row's index, and are called in order.
struct LogitsReader {
  std::function<void(int row, Logits& logits)> take;
  // How a device that samples should do so. Unset, or giving nothing, leaves it to the host. It is
  // called for several rows before any of them is taken.
  std::function<std::optional<Draw>(int row)> draw = {};
};

}  // namespace abyssal
