#include "model/mtp.h"

namespace abyssal {

DraftLayer::DraftLayer(Workspace& workspace, const Matrix& embedding, const Loader& weights,
                       CacheFormat format, const Capacity& capacity)
    : workspace_(workspace),
      embedding_(embedding),
      embedding_norm_(weights.vector("embedding_norm")),
      state_norm_(weights.vector("state_norm")),
      join_(weights.matrix("join")),
      embedding_join_(workspace.config().has_streams() ? weights.matrix("embedding_join")
                                                       : nullptr),
      layer_(workspace.config(), workspace.config().layers(), weights, workspace.attention(),
             format, capacity),
      last_(make_residual(workspace.config(), weights, "")) {}

void DraftLayer::prepare(const Batch& batch, const std::vector<int32_t>& state_rows,
                         std::optional<int> variant) {
  workspace_.prepare(batch, variant);
  workspace_.upload_padded(state_rows, workspace_.activations().state_rows);
}

Tensor DraftLayer::join() {
  const Tensor stream = workspace_.activations().stream.first_rows(workspace_.rows());
  embedding_join_ ? join_each_stream(stream) : join_whole(stream);
  workspace_.pass().communicator.all_reduce(stream);
  return stream;
}

void DraftLayer::join_whole(Tensor stream) const {
  Operations& ops = workspace_.pass().ops;
  const Activations& activations = workspace_.activations();
  const float epsilon = workspace_.config().norm_epsilon;
  const Tensor joined = activations.joined.first_rows(stream.rows);
  const Tensor embedded = joined.columns(0, stream.width);
  const Tensor states = joined.columns(stream.width, stream.width);
  workspace_.embed(embedding_, stream);
  ops.gather_rows(activations.states, activations.state_rows, states);
  ops.rms_norm(stream, embedding_norm_.view(), epsilon, embedded);
  ops.rms_norm(states, state_norm_.view(), epsilon, states);
  const Range held = workspace_.config().shard.of_width(joined.width);
  ops.linear(joined.columns(held.first, held.count), *join_, stream);
}

void DraftLayer::join_each_stream(Tensor stream) const {
  Operations& ops = workspace_.pass().ops;
  const Activations& activations = workspace_.activations();
  const ModelConfig& config = workspace_.config();
  const int hidden = config.hidden_size;
  const Range held = config.shard.of_width(hidden);
  const auto by_stream = [&](Tensor x) {
    return Tensor::contiguous(x.data, stream.rows * config.residual.streams, hidden);
  };

  const Tensor states = by_stream(activations.joined);
  ops.gather_rows(activations.states, activations.state_rows,
                  activations.joined.first_rows(stream.rows));
  ops.rms_norm(states, state_norm_.view(), config.norm_epsilon, states);
  ops.linear(states.columns(held.first, held.count), *join_, by_stream(stream));

  const Tensor embedded = activations.normed.first_rows(stream.rows);
  const Tensor term = activations.branch.first_rows(stream.rows);
  workspace_.embed(embedding_, embedded);
  ops.rms_norm(embedded, embedding_norm_.view(), config.norm_epsilon, embedded);
  ops.linear(embedded.columns(held.first, held.count), *embedding_join_, term);
  for (int first = 0; first < stream.width; first += hidden)
    ops.add(term, 1, stream.columns(first, hidden));
}

void DraftLayer::write_kv() {
  workspace_.run(PassKind::kDraftKv, [&] {
    ResidualStream stream(workspace_.pass(), join());
    layer_.write_kv(workspace_.pass(), stream);
  });
}

Tensor DraftLayer::forward() {
  const Pass pass = workspace_.pass();
  workspace_.run(PassKind::kDraft, [&] {
    ResidualStream stream(pass, join());
    layer_.guess_experts(pass, stream);
    layer_.add_attention(pass, stream);
    layer_.add_mlp(pass, stream);
    keep_states(*last_, stream);
  });
  return head_inputs().first_rows(workspace_.batch().rows());
}

void DraftLayer::keep_states(const Residual& last, ResidualStream& stream) const {
  const Pass pass = workspace_.pass();
  const int rows = stream.rows.rows;
  pass.ops.add_and_norm(last.read(pass, stream, head_inputs().first_rows(rows)));
  if (workspace_.config().has_streams()) {
    pass.ops.gather_rows(stream.rows, pass.activations.each_row,
                         pass.activations.states.first_rows(rows));
  }
}

Tensor DraftLayer::head_inputs() const {
  const Activations& activations = workspace_.activations();
  return workspace_.config().has_streams() ? activations.normed : activations.states;
}

}  // namespace abyssal
