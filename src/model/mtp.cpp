#include "model/mtp.h"

namespace abyssal {

DraftLayer::DraftLayer(Workspace& workspace, const Matrix& embedding, const Loader& weights,
                       const PagedCaches& paging)
    : workspace_(workspace),
      embedding_(embedding),
      embedding_norm_(weights.vector("embedding_norm")),
      state_norm_(weights.vector("state_norm")),
      join_(weights.matrix("join")),
      layer_(workspace.config(), workspace.config().layers(), weights, workspace.attention(),
             paging),
      norm_(weights.vector("norm")) {}

void DraftLayer::prepare(const Batch& batch, const std::vector<int32_t>& state_rows,
                         std::optional<int> variant) {
  workspace_.prepare(batch, variant);
  workspace_.upload_padded(state_rows, workspace_.activations().state_rows);
}

Tensor DraftLayer::join() {
  Operations& ops = workspace_.pass().ops;
  const Activations& activations = workspace_.activations();
  const float epsilon = workspace_.config().norm_epsilon;
  const Tensor stream = activations.stream.first_rows(workspace_.rows());
  const Tensor joined = activations.joined.first_rows(stream.rows);
  const Tensor embedded = joined.columns(0, stream.width);
  const Tensor states = joined.columns(stream.width, stream.width);
  workspace_.embed(embedding_, stream);
  ops.gather_rows(activations.states, activations.state_rows, states);
  ops.rms_norm(stream, embedding_norm_.view(), epsilon, embedded);
  ops.rms_norm(states, state_norm_.view(), epsilon, states);
  const Range held = workspace_.config().shard.of_width(joined.width);
  ops.linear(joined.columns(held.first, held.count), *join_, stream);
  workspace_.pass().communicator.all_reduce(stream);
  return stream;
}

void DraftLayer::write_kv() {
  workspace_.run(PassKind::kDraftKv, [&] { layer_.write_kv(workspace_.pass(), join()); });
}

Tensor DraftLayer::forward() {
  const Pass pass = workspace_.pass();
  const Tensor states = pass.activations.states;
  workspace_.run(PassKind::kDraft, [&] {
    const Tensor stream = join();
    layer_.add_attention(pass, stream);
    layer_.add_mlp(pass, stream);
    pass.ops.rms_norm(stream, norm_.view(), workspace_.config().norm_epsilon,
                      states.first_rows(stream.rows));
  });
  return states.first_rows(workspace_.batch().rows());
}

}  // namespace abyssal
