#include "model/decoder.h"

#include <numeric>
#include <set>

#include "core/random.h"

namespace abyssal {

Decoder::Decoder(const ModelConfig& config, const WeightStore& weights, const Placement& placement,
                 CacheFormat cache_format, const Capacity& capacity)
    : workspace_(config, placement.main,
                 placement.communicator != nullptr ? *placement.communicator : alone_,
                 capacity.rows),
      host_logits_(config.vocab_size) {
  for (Portion each{0, config.portion.ranks}; each.rank < each.ranks; ++each.rank)
    vocabulary_cuts_.push_back(each.of_width(config.vocab_size).end());
  const Limits limits =
      limits_of(config, workspace_.activations().stream.rows, capacity.pages * kPageTokens);
  std::set<ExpertRunner*> runners = {&placement.main};
  for (const auto& [layer, runner] : placement.routed_experts) runners.insert(runner);
  for (ExpertRunner* runner : runners) runner->reserve(limits);

  const auto plan = [&](int index) {
    ExpertRunner* experts = config.is_moe(index) ? &placement.experts_of(index) : nullptr;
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
  const Tensor kept = workspace_.activations().kept;
  workspace_.run(Workspace::Errand::kModel,
                 [&] { run_layers(kept.first_rows(workspace_.output_rows())); });
  return kept.first_rows(static_cast<int>(workspace_.batch().output_rows.size()));
}

void Decoder::run_layers(Tensor kept) {
  const Pass pass = workspace_.pass();
  Backend& backend = pass.backend;
  const Activations& activations = pass.activations;
  const Tensor stream = activations.stream.first_rows(workspace_.rows());
  workspace_.embed(*embedding_, stream);
  for (const Layer& layer : layers_) {
    layer.add_attention(pass, stream);
    if (&layer != &layers_.back()) layer.add_mlp(pass, stream);
  }

  const auto finish = [&](Tensor rows, Tensor states) {
    layers_.back().add_mlp(pass, rows);
    backend.rms_norm(rows, norm_.view(), workspace_.config().norm_epsilon, states);
  };
  if (draft_layer_) {
    finish(stream, activations.states.first_rows(stream.rows));
    if (kept.rows > 0) backend.gather_rows(activations.states, activations.output_rows, kept);
  } else if (kept.rows > 0) {
    // The last MLP then feeds no cache, so it matters only to rows that need logits.
    backend.gather_rows(activations.stream, activations.output_rows, kept);
    finish(kept, kept);
  }
}

Tensor Decoder::logits(Tensor states) {
  const int rows = std::min(workspace_.bucket(states.rows), kLogitRows);
  const Tensor logits = workspace_.activations().logits.first_rows(rows);
  const Range held = workspace_.config().portion.of_width(logits.width);
  workspace_.backend().linear(states.first_rows(rows), head_ ? *head_ : *embedding_,
                              logits.columns(held.first, held.count));
  workspace_.pass().communicator.collect(logits, vocabulary_cuts_);
  return logits.first_rows(states.rows);
}

std::array<std::optional<Token>, kLogitRows> Decoder::draw(Tensor logits, int first,
                                                           const LogitsReader& reader) {
  if (!reader.draw || !workspace_.backend().samples()) return {};
  std::array<Draw, kLogitRows> draws;
  std::array<bool, kLogitRows> wanted{};
  for (int row = 0; row < logits.rows; ++row) {
    const std::optional<Draw> given = reader.draw(first + row);
    draws[row] = given.value_or(Draw());
    wanted[row] = given.has_value();
  }
  if (std::ranges::count(wanted, true) == 0) return {};
  std::array<Token, kLogitRows> tokens{};
  workspace_.backend().sample(logits, std::span(draws).first(logits.rows),
                              std::span(tokens).first(logits.rows));
  std::array<std::optional<Token>, kLogitRows> drawn;
  for (int row = 0; row < logits.rows; ++row) {
    if (wanted[row] && tokens[row] != kNotDrawn) drawn[row] = tokens[row];
  }
  return drawn;
}

void Decoder::read_logits(Tensor states, const LogitsReader& reader) {
  for (int first = 0; first < states.rows; first += kLogitRows) {
    const Tensor rows = logits(states.slice_rows(first, std::min(kLogitRows, states.rows - first)));
    if (!reader.take) continue;
    const auto drawn = draw(rows, first, reader);
    for (int row = 0; row < rows.rows; ++row) {
      Logits own(workspace_.backend(), rows.at(row), host_logits_, drawn[row]);
      reader.take(first + row, own);
    }
  }
}

void Decoder::warm_up() {
  const ModelConfig& config = workspace_.config();
  const LogitsReader reader{[](int, Logits& logits) { logits.values(); }};
  workspace_.backend().set_warming(true);
  for (const int rows : workspace_.buckets()) {
    std::vector<int32_t> counting(rows);
    std::iota(counting.begin(), counting.end(), 0);
    Batch batch;
    batch.append(std::vector<Token>(rows), 0, counting);
    batch.output_rows = counting;
    for (const Run::Form form : {Run::Form::kAbsorbed, Run::Form::kExpanded, Run::Form::kSparse}) {
      if (form == Run::Form::kExpanded && (config.latent() == nullptr || rows <= kMaxDecodeRows))
        continue;
      if (form == Run::Form::kSparse && config.indexer.top_k == 0) continue;
      workspace_.prepare(batch, form);
      read_logits(forward().first_rows(std::min(rows, kLogitRows)), reader);
      if (!draft_layer_) continue;
      draft_layer_->prepare(batch, counting, form);
      draft_layer_->forward();
    }
  }
  workspace_.backend().set_warming(false);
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
