#include "model/decoder.h"

#include "core/error.h"
#include "core/random.h"
#include "model/gqa.h"
#include "model/mla.h"
#include "model/moe.h"

namespace abyssal {

Decoder::Decoder(const ModelConfig& config, const WeightStore& weights, const Placement& placement,
                 CacheFormat cache_format, const Capacity& capacity)
    : config_(config),
      backend_(placement.main),
      cache_spec_(cache_spec(config, cache_format)),
      rope_(config.rope),
      memory_(backend_.allocate(Activations(config, capacity.rows, nullptr).bytes)),
      activations_(config, capacity.rows, memory_->data()),
      layers_(config.layers()) {
  const Limits limits = limits_of(config, capacity.rows, capacity.pages * kPageTokens);
  backend_.reserve(limits);
  for (const auto& [layer, backend] : placement.routed_experts) backend->reserve(limits);

  const Loader top(weights, backend_);
  embedding_ = top.matrix("embedding");
  norm_ = top.vector("norm");
  if (!config.tied_head) head_ = top.matrix("head");
  for (int index = 0; Layer & layer : layers_) {
    const Loader loader = top.within("layers." + std::to_string(index));
    layer.cache = backend_.make_cache(cache_spec_, capacity.pages);
    layer.attention_norm = loader.vector("attention_norm");
    layer.mlp_norm = loader.vector("mlp_norm");
    std::unique_ptr<Indexer> indexer;
    if (config.indexer.in(index)) {
      layer.index_cache =
          backend_.make_cache(index_cache_spec(config, cache_format), capacity.pages);
      indexer = std::make_unique<Indexer>(config, loader.within("attention.indexer"),
                                          *layer.index_cache, cache_format);
    }
    if (config.latent() != nullptr) {
      layer.attention = std::make_unique<LatentAttention>(config, loader.within("attention"),
                                                          *layer.cache, std::move(indexer));
    } else {
      layer.attention =
          std::make_unique<GroupedAttention>(config, loader.within("attention"), *layer.cache);
    }
    if (config.layer_is_moe[index]) {
      layer.mlp = std::make_unique<MixtureOfExperts>(config.moe, loader.within("mlp"),
                                                     placement.experts_of(index));
    } else {
      layer.mlp = std::make_unique<DenseMlp>(loader.within("mlp"));
    }
    ++index;
  }
}

void Decoder::prepare(const Batch& batch) {
  require(batch.rows() <= activations_.stream.rows, "internal error: a batch of ", batch.rows(),
          " rows is over the capacity");
  batch_ = &batch;
  const int64_t rotary = config_.rope.width;
  angles_.resize(batch.rows() * rotary);
  runs_.clear();
  for (int index = 0; const Segment& segment : batch.segments) {
    for (int i = 0; i < segment.rows; ++i) {
      rope_.angles(segment.cached + i, &angles_[(segment.first_row + i) * rotary]);
    }
    const Run::Form form = attention_form(config_, segment);
    if (runs_.empty() || runs_.back().form != form) {
      runs_.push_back({{index, 0}, segment.first_row, 0, form});
    }
    runs_.back().segments.count += 1;
    runs_.back().rows += segment.rows;
    ++index;
  }
  upload(backend_, batch.tokens, activations_.tokens);
  upload(backend_, batch.output_rows, activations_.output_rows);
  upload(backend_, angles_, activations_.angles);
  backend_.prepare(batch);
}

void Decoder::forward() {
  const Tensor stream = activations_.stream.first_rows(batch_->rows());
  backend_.embed(*embedding_, activations_.tokens, stream);
  for (Layer& layer : layers_) {
    add_block(*layer.attention, layer.attention_norm, stream);
    if (&layer != &layers_.back()) add_block(*layer.mlp, layer.mlp_norm, stream);
  }

  // The last MLP feeds no cache, so it matters only to rows that need logits.
  const Tensor kept = activations_.kept.first_rows(static_cast<int>(batch_->output_rows.size()));
  if (kept.rows == 0) return;
  backend_.gather_rows(stream, activations_.output_rows, kept);
  add_block(*layers_.back().mlp, layers_.back().mlp_norm, kept);
  backend_.rms_norm(kept, norm_.view(), config_.norm_epsilon, kept);
}

void Decoder::add_block(Block& block, const Owned<float>& norm, Tensor stream) {
  const Pass pass{backend_,
                  activations_,
                  {0, static_cast<int>(batch_->segments.size())},
                  runs_,
                  activations_.angles};
  const Tensor normed = activations_.normed.first_rows(stream.rows);
  const Tensor branch = activations_.branch.first_rows(stream.rows);
  backend_.rms_norm(stream, norm.view(), config_.norm_epsilon, normed);
  block.forward(pass, normed, branch);
  backend_.add(branch, 1, stream);
}

Tensor Decoder::logits(int first, int count) {
  const Tensor logits = activations_.logits.first_rows(count);
  backend_.linear(activations_.kept.slice_rows(first, count), head_ ? *head_ : *embedding_, logits);
  return logits;
}

void Decoder::fill_cache() {
  const int rows = batch_->rows();
  const auto random = [&](int width) {
    Owned<float> tensor(backend_, rows, width);
    std::vector<float> values(int64_t{rows} * width);
    fill_random(batch_->segments[0].cached, 1, values.data(), std::ssize(values));
    upload(backend_, values, tensor.view());
    return tensor;
  };
  const Owned<float> memory = random(cache_spec_.groups * cache_spec_.width());
  const Owned<float> index_keys = random(config_.indexer.width);
  const Tensor records = memory.view().split_heads(cache_spec_.groups);
  for (Layer& layer : layers_) {
    if (layer.index_cache) backend_.write_index_keys(*layer.index_cache, index_keys.view());
    backend_.write_cache(*layer.cache, records.columns(0, cache_spec_.first_width),
                         records.columns(cache_spec_.first_width, cache_spec_.second_width));
  }
}

}  // namespace abyssal
