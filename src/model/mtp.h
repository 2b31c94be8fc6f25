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
             const PagedCaches& paging);

  // Row i holds the token after its position, and takes its state from row state_rows[i] of the
  // last forward pass, be that the model's or this layer's.
  void prepare(const Batch& batch, const std::vector<int32_t>& state_rows,
               std::optional<int> variant = {});
  // Only fills the caches. No layer follows this one, so that takes neither attention nor experts.
  void write_kv();
  // Also returns the state of every row.
  Tensor forward();

 private:
  Tensor join();

  Workspace& workspace_;
  const Matrix& embedding_;
  Owned<float> embedding_norm_;
  Owned<float> state_norm_;
  std::unique_ptr<Matrix> join_;
  Layer layer_;
  Owned<float> norm_;
};

}  // namespace abyssal
