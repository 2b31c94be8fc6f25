#pragma once

#include "model/loader.h"

namespace abyssal {

// How a branch meets the residual stream, which is [rows, ModelConfig::row_width()].
class Residual {
 public:
  virtual ~Residual() = default;

  // The branch's input, normed. `out` may be the stream's first columns.
  virtual void read(const Pass& pass, Tensor stream, Tensor out) const = 0;
  // Adds the branch's output. No other read() may come between that branch's and this.
  virtual void write(const Pass& pass, Tensor branch, Tensor stream) const = 0;
};

// A plain sum, or hyper-connections. `prefix` starts the names of its weights, such as "mlp_", and
// is empty for what the output head reads through. `is_first`: no branch comes before it. The
// config must outlive it.
std::unique_ptr<Residual> make_residual(const ModelConfig& config, const Loader& weights,
                                        const std::string& prefix, bool is_first = false);

}  // namespace abyssal
