#include "model/layer.h"

#include "model/moe.h"

namespace abyssal {
namespace {

Norm branch_input(const Pass& pass, const Residual& residual, ResidualStream& stream) {
  return residual.read(pass, stream, pass.activations.normed.first_rows(stream.rows.rows));
}

void add_branch(const Pass& pass, const Residual& residual, Block& block, ResidualStream& stream) {
  block.forward(pass, branch_input(pass, residual, stream), stream.branch);
  pass.communicator.all_reduce(stream.branch);
  residual.write(pass, stream);
}

}  // namespace

Layer::Layer(const ModelConfig& config, int index, const Loader& weights,
             AttentionWorkspace& workspace, CacheFormat format, const Capacity& capacity)
    : around_attention_(
          make_residual(config, weights, "attention_", index == 0 || index == config.layers())),
      around_mlp_(make_residual(config, weights, "mlp_")) {
  std::vector<KvCache*> caches;
  for (const RecordSpec& spec : config.attention->caches(index, format)) {
    caches_.push_back(weights.device().make_cache(spec, capacity.pages_of(spec)));
    caches.push_back(caches_.back().get());
  }
  attention_ = workspace.make_block(index, weights.within("attention"), caches);
  if (config.is_moe(index)) {
    auto experts = std::make_unique<MixtureOfExperts>(config, index, weights.within("mlp"));
    if (experts->takes_guesses()) guesser_ = experts.get();
    mlp_ = std::move(experts);
  } else {
    mlp_ = std::make_unique<DenseMlp>(weights.within("mlp"));
  }
}

void Layer::guess_experts(const Pass& pass, ResidualStream& stream) const {
  if (guesser_ == nullptr) return;
  const int rows = stream.settled(pass.ops).rows;
  ResidualStream first_chunk = stream.slice_rows(0, std::min(rows, pass.chunk_rows));
  guesser_->guess(pass, branch_input(pass, *around_mlp_, first_chunk));
}

void Layer::add_attention(const Pass& pass, ResidualStream& stream) const {
  add_branch(pass, *around_attention_, *attention_, stream);
}

void Layer::add_mlp(const Pass& pass, ResidualStream& stream) const {
  add_branch(pass, *around_mlp_, *mlp_, stream);
}

void Layer::write_kv(const Pass& pass, ResidualStream& stream) const {
  attention_->write_kv(pass, branch_input(pass, *around_attention_, stream));
}

}  // namespace abyssal
