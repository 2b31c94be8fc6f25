#include "model/layer.h"

#include "model/gqa.h"
#include "model/mla.h"
#include "model/moe.h"

namespace abyssal {
namespace {

void add_branch(const Pass& pass, Block& block, Tensor x, Tensor stream) {
  const Tensor branch = pass.activations.branch.first_rows(stream.rows);
  block.forward(pass, x, branch);
  pass.communicator.sum(branch);
  pass.backend.add(branch, 1, stream);
}

}  // namespace

Layer::Layer(const ModelConfig& config, const Loader& weights, const LayerPlan& plan)
    : norm_epsilon_(config.norm_epsilon),
      cache_spec_(cache_spec(config, plan.cache_format)),
      cache_(weights.backend().make_cache(cache_spec_, plan.pages)),
      attention_norm_(weights.vector("attention_norm")),
      mlp_norm_(weights.vector("mlp_norm")) {
  std::unique_ptr<Indexer> indexer;
  if (plan.indexed) {
    index_cache_ =
        weights.backend().make_cache(index_cache_spec(config, plan.cache_format), plan.pages);
    indexer = std::make_unique<Indexer>(config, weights.within("attention.indexer"), *index_cache_,
                                        plan.cache_format);
  }
  if (config.latent() != nullptr) {
    attention_ = std::make_unique<LatentAttention>(config, weights.within("attention"), *cache_,
                                                   std::move(indexer));
  } else {
    attention_ = std::make_unique<GroupedAttention>(config, weights.within("attention"), *cache_);
  }
  if (plan.routed_experts != nullptr) {
    mlp_ = std::make_unique<MixtureOfExperts>(config, weights.within("mlp"), *plan.routed_experts);
  } else {
    mlp_ = std::make_unique<DenseMlp>(weights.within("mlp"));
  }
}

Tensor Layer::normed(const Pass& pass, Tensor stream, const Owned<float>& norm) const {
  const Tensor out = pass.activations.normed.first_rows(stream.rows);
  pass.backend.rms_norm(stream, norm.view(), norm_epsilon_, out);
  return out;
}

void Layer::add_attention(const Pass& pass, Tensor stream) const {
  add_branch(pass, *attention_, normed(pass, stream, attention_norm_), stream);
}

void Layer::add_mlp(const Pass& pass, Tensor stream) const {
  add_branch(pass, *mlp_, normed(pass, stream, mlp_norm_), stream);
}

void Layer::remember(const Pass& pass, Tensor stream) const {
  attention_->remember(pass, normed(pass, stream, attention_norm_));
}

void Layer::fill_cache(Backend& backend, Tensor records, Tensor index_keys) const {
  if (index_cache_) backend.write_index_keys(*index_cache_, index_keys);
  backend.write_cache(*cache_, records.columns(0, cache_spec_.first_width),
                      records.columns(cache_spec_.first_width, cache_spec_.second_width));
}

}  // namespace abyssal
