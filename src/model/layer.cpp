#include "model/layer.h"

#include "model/moe.h"

namespace abyssal {
namespace {

void add_branch(const Pass& pass, Block& block, Tensor x, Tensor stream) {
  const Tensor branch = pass.activations.branch.first_rows(stream.rows);
  block.forward(pass, x, branch);
  pass.communicator.all_reduce(branch);
  pass.ops.add(branch, 1, stream);
}

}  // namespace

Layer::Layer(const ModelConfig& config, int index, const Loader& weights,
             const AttentionWorkspace& workspace, const PagedCaches& paging)
    : norm_epsilon_(config.norm_epsilon),
      attention_norm_(weights.vector("attention_norm")),
      mlp_norm_(weights.vector("mlp_norm")) {
  std::vector<KvCache*> caches;
  for (const CacheSpec& spec : config.attention->caches(index, paging.format)) {
    caches_.push_back(weights.device().make_cache(spec.record, paging.pages));
    caches.push_back(caches_.back().get());
  }
  attention_ = workspace.make_block(index, weights.within("attention"), caches);
  if (config.is_moe(index)) {
    mlp_ = std::make_unique<MixtureOfExperts>(config, weights.within("mlp"));
  } else {
    mlp_ = std::make_unique<DenseMlp>(weights.within("mlp"));
  }
}

Tensor Layer::normed(const Pass& pass, Tensor stream, const Owned<float>& norm) const {
  const Tensor out = pass.activations.normed.first_rows(stream.rows);
  pass.ops.rms_norm(stream, norm.view(), norm_epsilon_, out);
  return out;
}

void Layer::add_attention(const Pass& pass, Tensor stream) const {
  add_branch(pass, *attention_, normed(pass, stream, attention_norm_), stream);
}

void Layer::add_mlp(const Pass& pass, Tensor stream) const {
  add_branch(pass, *mlp_, normed(pass, stream, mlp_norm_), stream);
}

void Layer::write_kv(const Pass& pass, Tensor stream) const {
  attention_->write_kv(pass, normed(pass, stream, attention_norm_));
}

}  // namespace abyssal
