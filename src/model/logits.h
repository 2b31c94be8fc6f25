#pragma once

#include <functional>
#include <optional>

#include "backend/device.h"

namespace abyssal {

// One row of logits, which comes to the host only if somebody looks at it.
class Logits {
 public:
  Logits(Device& device, const float* row, std::span<float> host_copy, std::optional<Token> drawn)
      : device_(device), row_(row), host_copy_(host_copy), drawn_(drawn) {}

  // If the device has sampled the row, which it does only with finite logits.
  std::optional<Token> drawn() const { return drawn_; }

  std::span<const float> values() {
    if (row_ != nullptr) device_.download(row_, std::as_writable_bytes(host_copy_));
    row_ = nullptr;
    return host_copy_;
  }

 private:
  Device& device_;
  const float* row_;
  std::span<float> host_copy_;
  std::optional<Token> drawn_;
};

// Who reads the logits of some rows. Both are given the row's index, and are called in order.
struct LogitsReader {
  std::function<void(int row, Logits& logits)> take;
  // How a device that samples should do so. Unset, or giving nothing, leaves it to the host. It is
  // called for several rows before any of them is taken.
  std::function<std::optional<SamplingParams>(int row)> draw = {};
  // If not empty, only the tokens in these panels of the head need logits.
  std::span<const int32_t> shortlist = {};
  // For PassKind::kDraftBlock, whose rows come place by place and are indexed by their blocks: the
  // latest token of each block. None: no more places are wanted.
  std::function<std::vector<Token>()> latest = {};
};

}  // namespace abyssal
