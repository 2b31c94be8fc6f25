// What the parts of a decoder layer have in common.
#pragma once

#include "backend/operations.h"
#include "model/activations.h"
#include "parallel/communicator.h"

namespace abyssal {

// The prepared batch, as the layers see it.
struct Pass {
  Operations& ops;
  Communicator& communicator;
  const Activations& activations;
  SegmentRange segments;  // All of them, or of the chunk whose turn it is.
  IndexTensor tokens;     // Of the rows, if the model routes by token id.
  int chunk_rows;         // The most that an operation with scratch takes.

  // Calls body(first row, rows): once, unless the batch is long.
  template <typename Body>
  void in_chunks(int rows, const Body& body) const {
    for (int first = 0; first < rows; first += chunk_rows)
      body(first, std::min(chunk_rows, rows - first));
  }
};

// Attention or an MLP: from the stream, through a norm that the block has to run, to this rank's
// term of what is added to it.
class Block {
 public:
  virtual ~Block() = default;
  virtual void forward(const Pass& pass, const Norm& input, Tensor out) = 0;
};

// Projections of one input, side by side. They are one matrix unless their formats differ.
struct Projections {
  void apply(Operations& ops, Tensor x, Tensor out) const {
    for (int first = 0; const auto& matrix : matrices) {
      ops.linear(x, *matrix, out.columns(first, matrix->layout().rows));
      first += matrix->layout().rows;
    }
  }
  void apply(Operations& ops, const Norm& input, Tensor out) const {
    for (int first = 0; const auto& matrix : matrices) {
      const Tensor own = out.columns(first, matrix->layout().rows);
      first == 0 ? ops.norm_and_linear(input, *matrix, own) : ops.linear(input.out, *matrix, own);
      first += own.width;
    }
  }

  std::vector<std::unique_ptr<Matrix>> matrices;
};

}  // namespace abyssal
