#include "model/dspark.h"

#include "core/error.h"

namespace abyssal {

Dspark::Dspark(Workspace& workspace, const Matrix& embedding, const Loader& weights,
               CacheFormat format, const Capacity& capacity)
    : workspace_(workspace),
      config_(*workspace.config().dspark),
      embedding_(embedding),
      mean_(weights.device(), 1, workspace.config().residual.streams),
      join_(weights.matrix("0.join")),
      state_norm_(weights.vector("0.state_norm")) {
  const ModelConfig& model = workspace.config();
  const int streams = model.residual.streams;
  upload(weights.device(), std::vector(streams, 1 / static_cast<float>(streams)), mean_.view());
  for (int stage = 0; stage < config_.layers; ++stage) {
    layers_.emplace_back(model, model.layers() + stage, weights.within(concat(stage)),
                         workspace.attention(), format, capacity);
  }
  const Loader last = weights.within(concat(config_.layers - 1));
  last_ = make_residual(model, last, "");
  markov_embedding_ = last.matrix("markov_embedding");
  markov_head_ = last.matrix("markov_head");
}

void Dspark::tap(int layer, Tensor stream) const {
  const auto found = std::ranges::find(config_.taps, layer);
  if (found == config_.taps.end()) return;
  const int hidden = workspace_.config().hidden_size;
  const Tensor states = workspace_.activations().states.first_rows(stream.rows);
  workspace_.pass().ops.read_streams(
      streams_of(workspace_.config(), stream), mean_.view().repeat_row(stream.rows),
      states.columns(static_cast<int>(found - config_.taps.begin()) * hidden, hidden));
}

void Dspark::write_kv() const {
  const ModelConfig& model = workspace_.config();
  workspace_.for_each_chunk([&](const Pass& pass, int first, int rows) {
    const Tensor states = pass.activations.states.slice_rows(first, rows);
    const Tensor joined = pass.activations.branch.first_rows(rows);
    const Range held = model.shard.of_width(states.width);
    pass.ops.linear(states.columns(held.first, held.count), *join_, joined);
    pass.communicator.all_reduce(joined);
    const Norm input{joined, state_norm_.view(), model.norm_epsilon,
                     pass.activations.normed.first_rows(rows)};
    for (const Layer& layer : layers_) layer.attention().write_kv(pass, input);
  });
}

Tensor Dspark::forward() const {
  const Pass pass = workspace_.pass();
  const int rows = workspace_.rows();
  workspace_.run(PassKind::kDraftBlock, [&] {
    ResidualStream stream(pass, pass.activations.stream.first_rows(rows));
    workspace_.embed(embedding_, stream.rows);
    for (const Layer& layer : layers_) {
      layer.guess_experts(pass, stream);
      layer.add_attention(pass, stream);
      layer.add_mlp(pass, stream);
    }
    pass.ops.add_and_norm(last_->read(pass, stream, pass.activations.normed.first_rows(rows)));
  });
  return pass.activations.normed.first_rows(workspace_.batch().rows());
}

// Every rank holds the Markov head whole, so that rank 0 can run it alone.
Tensor Dspark::logits_at(int place, Tensor all, const std::vector<Token>& before) const {
  const Pass pass = workspace_.pass();
  const Activations& activations = pass.activations;
  const auto blocks = static_cast<int>(before.size());
  std::vector<int32_t> own(blocks);
  for (int block = 0; block < blocks; ++block) own[block] = block * config_.block + place;
  workspace_.upload_padded(own, activations.state_rows);
  workspace_.upload_padded(before, activations.tokens);

  const int rows = std::min(workspace_.bucket(blocks), activations.logits.rows);
  const Tensor states = activations.markov_states.first_rows(rows);
  const Tensor transitions = activations.transitions.first_rows(rows);
  const Tensor logits = activations.draft_logits.first_rows(rows);
  pass.ops.embed(*markov_embedding_, activations.tokens, states);
  pass.ops.linear(states, *markov_head_, transitions);
  // From all the room for them, whose shape doesn't depend on the batch.
  pass.ops.gather_rows(all.first_rows(activations.logits.rows), activations.state_rows, logits);
  pass.ops.add(transitions, 1, logits);
  return logits.first_rows(blocks);
}

}  // namespace abyssal
