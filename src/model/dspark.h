#pragma once

#include "model/layer.h"
#include "model/workspace.h"

namespace abyssal {

// DSpark guesses a block of tokens in one pass of a few layers. The block's rows are the newest
// token and then noise. They see one another, and a window of records that those layers make from
// the model's own streams. A Markov head then lets each guess depend on the one before.
//
// A block's records lie past the end of the sequence, where the model's next pass replaces them.
class Dspark {
 public:
  Dspark(Workspace& workspace, const Matrix& embedding, const Loader& weights, CacheFormat format,
         const Capacity& capacity);

  // In the model's pass: before each layer and after the last, and then to fill the windows.
  void tap(int layer, Tensor stream) const;
  void write_kv() const;

  // Every segment of the prepared batch is a block. Returns what the output head takes.
  Tensor forward() const;
  // The logits at one place of each block, given those of all rows and each block's token before.
  Tensor logits_at(int place, Tensor all, const std::vector<Token>& before) const;

  std::span<const Layer> layers() const { return layers_; }

 private:
  Workspace& workspace_;
  const DsparkConfig& config_;
  const Matrix& embedding_;
  Owned<float> mean_;  // The mix that reads it.
  std::unique_ptr<Matrix> join_;
  Owned<float> state_norm_;
  std::vector<Layer> layers_;
  std::unique_ptr<Residual> last_;
  std::unique_ptr<Matrix> markov_embedding_;
  std::unique_ptr<Matrix> markov_head_;
};

}  // namespace abyssal
