#include "model/attention/mla/mla.h"

#include <algorithm>

#include "model/attention/mla/workspace.h"

namespace abyssal {
namespace {

class Mla final : public AttentionKind {
 public:
  explicit Mla(MlaConfig config) : config_(std::move(config)) {}

  std::string_view name() const override { return "mla"; }
  int heads() const override { return config_.heads; }
  Sparsity sparsity() const override { return {config_.indexer.top_k, config_.indexer.heads}; }

  std::vector<std::string_view> needs() const override {
    using namespace optional_operation;
    if (!config_.is_sparse()) return {kAttendExpanded};
    return {kAttendExpanded, kLayerNorm, kHadamard, kSelect};
  }

  void add_weights(const WeightScope& scope, int layer) const override {
    constexpr ShardAxis kHeads = ShardAxis::kHeads;
    const int hidden = config_.hidden_size;
    const int query_rank = config_.query_rank;
    const int queries = config_.query_width();
    const Part keys{"kv_a_proj_with_mqa.weight", config_.latent_rank + config_.rope.width, hidden};
    if (query_rank > 0) {
      scope.add_input("down", Role::kAttention, {{"q_a_proj.weight", query_rank, hidden}, keys});
      if (config_.has_indexer(layer))
        add_indexer(scope.within("indexer", "indexer").only_ranking());
      scope.vector("query_norm", "q_a_layernorm.weight", query_rank);
      scope.add("query_up", Role::kAttention, {{"q_b_proj.weight", queries, query_rank, kHeads}});
    } else {
      scope.add_input("down", Role::kAttention, {{"q_proj.weight", queries, hidden, kHeads}, keys});
    }
    scope.vector("latent_norm", "kv_a_layernorm.weight", config_.latent_rank);
    add_up_projections(scope);
    scope.add("output", Role::kAttention,
              {{"o_proj.weight", hidden, config_.heads * config_.value_width}}, kHeads);
  }

  std::vector<RecordSpec> caches(int layer, CacheFormat format) const override {
    using enum RecordSpec::Kind;
    const RecordSpec latents{kLatent, format, 1, config_.latent_rank, config_.rope.width};
    if (!config_.has_indexer(layer)) return {latents};
    return {latents, {kIndexKey, format, 1, config_.indexer.width, 0}};
  }

  std::unique_ptr<AttentionWorkspace> make_workspace(Arena& arena) const override {
    return std::make_unique<MlaWorkspace>(config_, arena);
  }

  void raise_limits(Limits& limits) const override {
    limits.allow_input(1, config_.query_rank);
    limits.allow_input(config_.heads,
                       std::max({config_.latent_rank, config_.content_width, config_.value_width}));
    limits.allow_input(config_.indexer.heads, config_.indexer.width);
    limits.expanded_width = config_.content_width + config_.rope.width + config_.value_width;
  }

  // Every rank keeps the whole cache, and the whole indexer.
  std::shared_ptr<const AttentionKind> shard(const Shard& shard) const override {
    MlaConfig config = config_;
    config.heads = shard.of_count(config_.heads).count;
    return std::make_shared<Mla>(config);
  }

  std::vector<AttentionCost> costs(const Workload& workload) const override {
    const IndexerConfig& indexer = config_.indexer;
    const double keys = mean_keys(workload);
    const double heads = 1.0 * config_.layers * config_.heads;
    const bool sparse = config_.is_sparse() && keys > indexer.top_k;
    const double indexers = sparse ? std::ranges::count(indexer.in_layer, true) : 0;
    const AttentionCost absorbed{heads * (sparse ? indexer.top_k : keys) *
                                     (2 * config_.latent_rank + config_.rope.width) +
                                 indexers * keys * indexer.heads * indexer.width};
    if (workload.phase == Phase::kDecode) return {absorbed};
    const double width = config_.content_width + config_.value_width;
    return {absorbed,
            {heads * (width + config_.rope.width) * keys,
             heads * width * config_.latent_rank * workload.depth / workload.tokens}};
  }

 private:
  void add_indexer(const WeightScope& scope) const {
    const IndexerConfig& indexer = config_.indexer;
    const int hidden = config_.hidden_size;
    scope.add_input("key", Role::kIndexer, {{"wk.weight", indexer.width, hidden}});
    scope.add_input("head_weights", Role::kIndexer,
                    {{"weights_proj.weight", indexer.heads, hidden}});
    scope.vector("key_norm", "k_norm.weight", indexer.width);
    scope.vector("key_bias", "k_norm.bias", indexer.width);
    scope.add("query_up", Role::kIndexer,
              {{"wq_b.weight", indexer.heads * indexer.width, config_.query_rank}});
  }

  // W_UK is held twice: as it is for the expanded form, and transposed for the absorbed.
  void add_up_projections(const WeightScope& scope) const {
    const int heads = config_.heads;
    const int rank = config_.latent_rank;
    const int content = config_.content_width;
    const int value = config_.value_width;
    if (config_.split_latent_up) {
      const Part absorb{"k_b_proj.weight", heads * rank, content};
      scope.per_head("key_up", absorb, rank, {rank, 0, true}).prefill_only = true;
      scope.per_head("key_absorb", absorb, rank, {rank, 0, false});
      scope.per_head("value_up", {"v_b_proj.weight", heads * value, rank}, value,
                     {value, 0, false});
    } else {
      const Part up{"kv_b_proj.weight", heads * (content + value), rank};
      scope.per_head("key_up", up, content, {content + value, 0, false}).prefill_only = true;
      scope.per_head("key_absorb", up, content, {content + value, 0, true});
      scope.per_head("value_up", up, value, {content + value, content, false});
    }
  }

  MlaConfig config_;
};

}  // namespace

std::shared_ptr<const AttentionKind> read_mla(const Fields& fields, const ModelConfig& model) {
  return std::make_shared<Mla>(read_mla_config(fields, model));
}

std::shared_ptr<const AttentionKind> read_sparse_mla(const Fields& fields,
                                                     const ModelConfig& model) {
  MlaConfig config = read_mla_config(fields, model);
  config.indexer = read_indexer_config(fields, config);
  return std::make_shared<Mla>(config);
}

}  // namespace abyssal
