#pragma once

#include "model/loader.h"

namespace abyssal {

// How a branch meets the residual stream, which is [rows, ModelConfig::stream_width()].
class Residual {
 public:
  virtual ~Residual() = default;

  // The branch's input, normed. `out` may be the stream's first columns.
  virtual void read(const Pass& pass, Tensor stream, Tensor out) const = 0;
  // Adds the branch's output. No other read() may come between that branch's and this.
  virtual void write(const Pass& pass, Tensor branch, Tensor stream) const = 0;
};

// A plain sum, or hyper-connections. `prefix` starts the names of its weights, such as "mlp_".
std::unique_ptr<Residual> make_residual(const ModelConfig& config, const Loader& weights,
                                        const std::string& prefix);

}  // namespace abyssal
