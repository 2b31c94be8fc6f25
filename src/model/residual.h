#pragma once

#include <utility>

#include "model/loader.h"

namespace abyssal {

// The residual stream of some rows.
struct ResidualStream {
  ResidualStream(const Pass& pass, Tensor rows)
      : rows(rows), branch(pass.activations.branch.first_rows(rows.rows)) {}

  ResidualStream slice_rows(int first, int count) const {
    ResidualStream part = *this;
    part.rows = rows.slice_rows(first, count);
    part.branch = branch.slice_rows(first, count);
    return part;
  }
  // For any reader but a Residual.
  Tensor settled(Operations& ops) {
    if (std::exchange(lacks_branch, false)) ops.add(branch, 1, rows);
    return rows;
  }

  Tensor rows;                // [rows, ModelConfig::row_width()]
  Tensor branch;              // The output of the latest.
  bool lacks_branch = false;  // A plain sum leaves it for the next norm to add.
};

// How a branch meets the residual stream.
class Residual {
 public:
  virtual ~Residual() = default;

  // The branch's input, which must be run before any other use of the stream. `out` may be the
  // stream's first columns.
  virtual Norm read(const Pass& pass, ResidualStream& stream, Tensor out) const = 0;
  // Adds the branch's output. No other read() may come between that branch's and this.
  virtual void write(const Pass& pass, ResidualStream& stream) const = 0;
};

// A plain sum, or hyper-connections. `prefix` starts the names of its weights, such as "mlp_", and
// is empty for what the output head reads through. `is_first`: no branch comes before it. The
// config must outlive it.
std::unique_ptr<Residual> make_residual(const ModelConfig& config, const Loader& weights,
                                        const std::string& prefix, bool is_first = false);

}  // namespace abyssal
