#pragma once

#include "model/layer.h"
#include "model/workspace.h"

namespace abyssal {

// Multi-token prediction (MTP). From the model's state at a position and the token that came next,
// the draft layer makes a state that predicts the token after that. Its caches have an entry for
// each position, in the same pages as the model's.
class DraftLayer {
 public:
  DraftLayer(Workspace& workspace, const Matrix& embedding, const Loader& weights,
             CacheFormat format, const Capacity& capacity);

  // Row i holds the token after its position, and takes its state from row state_rows[i] of the
  // last forward pass, be that the model's or this layer's. The batch must not be a long one.
  void prepare(const Batch& batch, const std::vector<int32_t>& state_rows,
               std::optional<int> variant = {});
  // Only fills the caches. No layer follows this one, so that takes neither attention nor experts.
  void write_kv();
  // Also returns what the output head takes, for every row.
  Tensor forward();

  // Ends a pass, the model's or this layer's, and keeps each row's state for the next. V3's is what
  // `last` makes of the stream for the output head. V4's is the streams themselves.
  void keep_states(const Residual& last, ResidualStream& stream) const;
  Tensor head_inputs() const;  // Of that pass, for every row.

  const Layer& layer() const { return layer_; }

 private:
  Tensor join();
  void join_whole(Tensor stream) const;
  void join_each_stream(Tensor stream) const;

  Workspace& workspace_;
  const Matrix& embedding_;
  Owned<float> embedding_norm_;
  Owned<float> state_norm_;
  std::unique_ptr<Matrix> join_;
  std::unique_ptr<Matrix> embedding_join_;  // Null: `join_` takes the embedding too.
  Layer layer_;
  std::unique_ptr<Residual> last_;
};

}  // namespace abyssal
