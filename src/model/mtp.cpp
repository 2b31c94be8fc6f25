#include "model/mtp.h"

namespace abyssal {

DraftLayer::DraftLayer(Workspace& workspace, const Matrix& embedding, const Loader& weights,
                       const LayerPlan& plan)
    : workspace_(workspace),
      embedding_(embedding),
      embedding_norm_(weights.vector("embedding_norm")),
      state_norm_(weights.vector("state_norm")),
      join_(weights.matrix("join")),
      layer_(workspace.config(), weights, plan),
      norm_(weights.vector("norm")) {}

void DraftLayer::prepare(const Batch& batch, const std::vector<int32_t>& state_rows,
                         std::optional<Run::Form> form) {
  workspace_.prepare(batch, form);
  workspace_.upload_padded(state_rows, workspace_.activations().state_rows);
}

Tensor DraftLayer::join() {
  Backend& backend = workspace_.backend();
  const Activations& activations = workspace_.activations();
  const float epsilon = workspace_.config().norm_epsilon;
  const Tensor stream = activations.stream.first_rows(workspace_.rows());
  const Tensor joined = activations.joined.first_rows(stream.rows);
  const Tensor embedded = joined.columns(0, stream.width);
  const Tensor states = joined.columns(stream.width, stream.width);
  workspace_.embed(embedding_, stream);
  backend.gather_rows(activations.states, activations.state_rows, states);
  backend.rms_norm(stream, embedding_norm_.view(), epsilon, embedded);
  backend.rms_norm(states, state_norm_.view(), epsilon, states);
  const Range held = workspace_.config().portion.of_width(joined.width);
  backend.linear(joined.columns(held.first, held.count), *join_, stream);
  workspace_.pass().communicator.sum(stream);
  return stream;
}

void DraftLayer::remember() {
  workspace_.run(Workspace::Errand::kDraftCaches,
                 [&] { layer_.remember(workspace_.pass(), join()); });
}

Tensor DraftLayer::forward() {
  const Pass pass = workspace_.pass();
  const Tensor states = pass.activations.states;
  workspace_.run(Workspace::Errand::kDraft, [&] {
    const Tensor stream = join();
    layer_.add_attention(pass, stream);
    layer_.add_mlp(pass, stream);
    pass.backend.rms_norm(stream, norm_.view(), workspace_.config().norm_epsilon,
                          states.first_rows(stream.rows));
  });
  return states.first_rows(workspace_.batch().rows());
}

}  // namespace abyssal
