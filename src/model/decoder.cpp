#include "model/decoder.h"

#include <numeric>

#include "core/error.h"
#include "core/random.h"

namespace abyssal {

Decoder::Decoder(const ModelConfig& config, const WeightStore& weights, const Placement& placement,
                 CacheFormat cache_format, const Capacity& capacity)
    : workspace_(config, placement, capacity), host_logits_(config.vocab_size) {
  for (Shard each{0, config.shard.ranks}; each.rank < each.ranks; ++each.rank)
    vocabulary_cuts_.push_back(each.of_width(config.vocab_size).end());
  const Limits limits = limits_of(config, workspace_.chunk_rows(),
                                  capacity.pages * paging_of(config).page_tokens, capacity);
  placement.device.reserve(limits);

  const Loader top(weights, placement);
  embedding_ = top.matrix("embedding");
  if (!config.engram.layers.empty()) engram_.emplace(workspace_, top);
  for (int index = 0; index < config.layers(); ++index) {
    layers_.emplace_back(workspace_.config(), index, top.within("layers." + std::to_string(index)),
                         workspace_.attention(), cache_format, capacity);
  }
  last_ = make_residual(workspace_.config(), top, "");
  if (!config.tied_head) head_ = top.matrix("head");
  const Loader draft = top.within("draft");
  if (config.uses_mtp())
    draft_layer_ =
        std::make_unique<DraftLayer>(workspace_, *embedding_, draft, cache_format, capacity);
  if (config.uses_dspark())
    dspark_ = std::make_unique<Dspark>(workspace_, *embedding_, draft, cache_format, capacity);
  placement.device.finish_loading();
}

std::vector<KvCache*> Decoder::caches() const {
  std::vector<KvCache*> all;
  const auto add = [&](const Layer& layer) {
    for (const auto& cache : layer.caches()) all.push_back(cache.get());
  };
  for (const Layer& layer : layers_) add(layer);
  if (draft_layer_) add(draft_layer_->layer());
  if (dspark_) std::ranges::for_each(dspark_->layers(), add);
  return all;
}

void Decoder::prepare(const Batch& batch, std::optional<int> variant) {
  workspace_.prepare(batch, variant);
  if (engram_) engram_->prepare();
  workspace_.device().start_step(batch.rows());
}

Tensor Decoder::forward() {
  workspace_.run(PassKind::kModel, [&] { run_layers(); });
  return workspace_.activations()
      .kept.first_rows(static_cast<int>(workspace_.batch().output_rows.size()))
      .columns(0, workspace_.config().hidden_size);
}

bool Decoder::drafter_needs_last_mlp() const {
  const ModelConfig& config = workspace_.config();
  return dspark_ ? config.dspark->taps.back() == config.layers() : draft_layer_ != nullptr;
}

void Decoder::run_layers() {
  Pass pass = workspace_.pass();
  Operations& ops = pass.ops;
  const Activations& activations = pass.activations;
  ResidualStream stream(pass, activations.stream.first_rows(workspace_.rows()));
  workspace_.embed(*embedding_, stream.rows);
  // The last layer's experts may see only the rows that need logits.
  const bool needs_all = drafter_needs_last_mlp() || workspace_.output_rows() == workspace_.rows();
  const std::span<const Layer> guessed =
      std::span(layers_).first(layers_.size() - (needs_all ? 0 : 1));
  for (size_t index = 0; index < layers_.size(); ++index) {
    const Layer& layer = layers_[index];
    if (engram_) engram_->add_to(static_cast<int>(index), stream.settled(ops));
    if (dspark_) dspark_->tap(static_cast<int>(index), stream.settled(ops));
    // With the next layer's too, the disk has work even where this one misses nothing.
    for (size_t ahead = index; ahead < std::min(index + 2, guessed.size()); ++ahead)
      guessed[ahead].guess_experts(pass, stream);
    ResidualStream chunk = stream;
    workspace_.for_each_chunk([&](const Pass& own, int first, int rows) {
      chunk = stream.slice_rows(first, rows);
      layer.add_attention(own, chunk);
    });
    stream.lacks_branch = chunk.lacks_branch;
    if (&layer != &layers_.back() || drafter_needs_last_mlp()) layer.add_mlp(pass, stream);
  }
  if (dspark_) {
    dspark_->tap(workspace_.config().layers(), stream.settled(ops));
    dspark_->write_kv();
  }

  const Tensor kept = activations.kept.first_rows(workspace_.output_rows());
  const Tensor outputs = kept.columns(0, workspace_.config().hidden_size);
  if (draft_layer_) {
    draft_layer_->keep_states(*last_, stream);
    if (kept.rows > 0)
      ops.gather_rows(draft_layer_->head_inputs(), activations.output_rows, outputs);
  } else if (kept.rows > 0) {
    stream.settled(ops);
    ops.gather_rows(activations.stream, activations.output_rows, kept);
    stream = {pass, kept};
    pass.tokens = activations.output_token_ids;
    // It feeds no cache, so it matters only to rows that need logits.
    if (!drafter_needs_last_mlp()) layers_.back().add_mlp(pass, stream);
    ops.add_and_norm(last_->read(pass, stream, outputs));
  }
}

Tensor Decoder::logits(Tensor states, std::span<const int32_t> shortlist) {
  require(states.rows <= workspace_.activations().logits.rows,
          "internal error: more rows of logits than there is room for");
  const int rows = std::min(workspace_.bucket(states.rows), kLogitRows);
  const Tensor logits = workspace_.activations().logits.first_rows(rows);
  const Range held = workspace_.config().shard.of_width(logits.width);
  Operations& ops = workspace_.pass().ops;
  const Matrix& head = head_ ? *head_ : *embedding_;
  if (shortlist.empty() || held.count < logits.width ||
      !workspace_.device().capabilities().has(optional_operation::kLinearInPart)) {
    ops.linear(states.first_rows(rows), head, logits.columns(held.first, held.count));
  } else {
    ops.linear_in_part(states.first_rows(rows), head, shortlist, logits);
  }
  workspace_.pass().communicator.gather(logits, vocabulary_cuts_);
  return logits.first_rows(states.rows);
}

std::array<std::optional<Token>, kLogitRows> Decoder::sample_on_device(Tensor logits, int first,
                                                                       const LogitsReader& reader) {
  if (!reader.draw || !workspace_.device().capabilities().has(optional_operation::kSample))
    return {};
  std::array<SamplingParams, kLogitRows> draws;
  std::array<bool, kLogitRows> wanted{};
  for (int row = 0; row < logits.rows; ++row) {
    const std::optional<SamplingParams> given = reader.draw(first + row);
    draws[row] = given.value_or(SamplingParams());
    wanted[row] = given.has_value();
  }
  if (std::ranges::count(wanted, true) == 0) return {};
  std::array<Token, kLogitRows> tokens{};
  workspace_.pass().ops.sample(logits, std::span(draws).first(logits.rows),
                               std::span(tokens).first(logits.rows));
  std::array<std::optional<Token>, kLogitRows> drawn;
  for (int row = 0; row < logits.rows; ++row) {
    if (wanted[row] && tokens[row] != kNotDrawn) drawn[row] = tokens[row];
  }
  return drawn;
}

void Decoder::hand_over(Tensor logits, int first, const LogitsReader& reader) {
  const auto drawn = sample_on_device(logits, first, reader);
  for (int row = 0; row < logits.rows; ++row) {
    Logits own(workspace_.device(), logits.at(row), host_logits_, drawn[row]);
    reader.take(first + row, own);
  }
}

void Decoder::read_logits(Tensor states, const LogitsReader& reader) {
  const int step = workspace_.activations().logits.rows;
  for (int first = 0; first < states.rows; first += step) {
    const Tensor rows =
        logits(states.slice_rows(first, std::min(step, states.rows - first)), reader.shortlist);
    if (reader.take) hand_over(rows, first, reader);
  }
}

void Decoder::draft_blocks(const Batch& batch, const LogitsReader& reader) {
  workspace_.prepare(batch);
  const Tensor all = logits(dspark_->forward(), reader.shortlist);
  for (int place = 0; reader.take && place < batch.segments[0].rows; ++place) {
    const std::vector<Token> before = reader.latest();
    if (before.empty()) return;
    hand_over(dspark_->logits_at(place, all, before), 0, reader);
  }
}

void Decoder::warm_up() {
  const LogitsReader reader{[](int, Logits& logits) { logits.values(); }};
  workspace_.device().set_warming(true);
  for (const int rows : workspace_.buckets()) {
    std::vector<int32_t> counting(rows);
    std::iota(counting.begin(), counting.end(), 0);
    Batch batch;
    batch.append(std::vector<Token>(rows), 0, counting, counting);
    batch.output_rows = counting;
    for (const int variant : workspace_.attention().variants(rows)) {
      prepare(batch, variant);
      read_logits(forward().first_rows(std::min(rows, kLogitRows)), reader);
      if (!draft_layer_) continue;
      draft_layer_->prepare(batch, counting, variant);
      draft_layer_->forward();
    }
  }
  // A count of blocks sets two buckets: that of their rows, and that of the Markov head's.
  const std::vector<Token> block(dspark_ ? workspace_.config().dspark->block : 0);
  const std::array<PageId, 1> page{};
  for (Batch batch; dspark_ && batch.rows() + std::ssize(block) <= kLogitRows;) {
    batch.append(block, 0, page, page);
    const auto latest = [&] { return std::vector<Token>(batch.segments.size()); };
    draft_blocks(batch, {.take = reader.take, .latest = latest});
  }
  workspace_.device().set_warming(false);
}

void Decoder::write_random_kv(const Batch& batch) {
  workspace_.prepare(batch);
  // Compressor inputs matter only to the one record that is still open.
  const auto is_attended = [](const KvCache& cache) {
    return cache.spec().kind != RecordSpec::Kind::kCompressorInput;
  };
  int widest = 0;
  for (const Layer& layer : layers_) {
    for (const auto& cache : layer.caches())
      if (is_attended(*cache))
        widest = std::max(widest, cache->spec().groups * cache->spec().width());
  }
  const Owned<float> random(workspace_.device(), batch.rows(), widest);
  std::vector<float> values(int64_t{batch.rows()} * widest);
  fill_random(batch.segments[0].cached, 1, values.data(), std::ssize(values));
  upload(workspace_.device(), values, random.view());

  Operations& ops = workspace_.pass().ops;
  for (const Layer& layer : layers_) {
    for (const auto& cache : layer.caches()) {
      if (!is_attended(*cache)) continue;
      const RecordSpec& spec = cache->spec();
      const Tensor records =
          random.view().columns(0, spec.groups * spec.width()).split_heads(spec.groups);
      if (spec.kind == RecordSpec::Kind::kIndexKey) {
        ops.write_index_keys(*cache, records);
      } else {
        ops.write_cache(*cache, records.columns(0, spec.first_width),
                        records.columns(spec.first_width, spec.second_width));
      }
    }
  }
}

}  // namespace abyssal
