#include "model/decoder.h"

#include "core/random.h"

namespace abyssal {

Decoder::Decoder(const ModelConfig& config, const WeightStore& weights, const Placement& placement,
                 CacheFormat cache_format, const Capacity& capacity)
    : workspace_(config, placement.main, capacity.rows), host_logits_(config.vocab_size) {
  const Limits limits = limits_of(config, capacity.rows, capacity.pages * kPageTokens);
  placement.main.reserve(limits);
  for (const auto& [layer, backend] : placement.routed_experts) backend->reserve(limits);

  const auto plan = [&](int index) {
    Backend* experts = config.is_moe(index) ? &placement.experts_of(index) : nullptr;
    return LayerPlan{config.is_indexed(index), experts, cache_format, capacity.pages};
  };
  const Loader top(weights, placement.main);
  embedding_ = top.matrix("embedding");
  for (int index = 0; index < config.layers(); ++index)
    layers_.emplace_back(config, top.within("layers." + std::to_string(index)), plan(index));
  norm_ = top.vector("norm");
  if (!config.tied_head) head_ = top.matrix("head");
  if (config.draft_layer) {
    draft_layer_ = std::make_unique<DraftLayer>(workspace_, *embedding_, top.within("draft"),
                                                plan(config.layers()));
  }
}

Tensor Decoder::forward() {
  const Pass pass = workspace_.pass();
  const Batch& batch = workspace_.batch();
  Backend& backend = pass.backend;
  const Activations& activations = pass.activations;
  const Tensor stream = activations.stream.first_rows(batch.rows());
  backend.embed(*embedding_, activations.tokens, stream);
  for (const Layer& layer : layers_) {
    layer.add_attention(pass, stream);
    if (&layer != &layers_.back()) layer.add_mlp(pass, stream);
  }

  const auto finish = [&](Tensor rows, Tensor states) {
    layers_.back().add_mlp(pass, rows);
    backend.rms_norm(rows, norm_.view(), workspace_.config().norm_epsilon, states);
  };
  const Tensor kept = activations.kept.first_rows(static_cast<int>(batch.output_rows.size()));
  if (draft_layer_) {
    finish(stream, activations.states.first_rows(stream.rows));
    backend.gather_rows(activations.states, activations.output_rows, kept);
  } else if (kept.rows > 0) {
    // The last MLP then feeds no cache, so it matters only to rows that need logits.
    backend.gather_rows(stream, activations.output_rows, kept);
    finish(kept, kept);
  }
  return kept;
}

Tensor Decoder::logits(Tensor states) {
  const Tensor logits = workspace_.activations().logits.first_rows(states.rows);
  workspace_.backend().linear(states, head_ ? *head_ : *embedding_, logits);
  return logits;
}

void Decoder::read_logits(Tensor states, const LogitsSink& sink) {
  for (int first = 0; first < states.rows; first += kLogitRows) {
    const Tensor rows = logits(states.slice_rows(first, std::min(kLogitRows, states.rows - first)));
    for (int row = 0; row < rows.rows; ++row) {
      workspace_.backend().download(rows.at(row), std::as_writable_bytes(std::span(host_logits_)));
      sink(first + row, host_logits_);
    }
  }
}

void Decoder::fill_cache() {
  Backend& backend = workspace_.backend();
  const Batch& batch = workspace_.batch();
  const auto random = [&](int width) {
    Owned<float> tensor(backend, batch.rows(), width);
    std::vector<float> values(int64_t{batch.rows()} * width);
    fill_random(batch.segments[0].cached, 1, values.data(), std::ssize(values));
    upload(backend, values, tensor.view());
    return tensor;
  };
  const CacheSpec spec = cache_spec(workspace_.config(), CacheFormat::kF32);
  const Owned<float> records = random(spec.groups * spec.width());
  const Owned<float> index_keys = random(workspace_.config().indexer.width);
  for (const Layer& layer : layers_)
    layer.fill_cache(backend, records.view().split_heads(spec.groups), index_keys.view());
}

}  // namespace abyssal
