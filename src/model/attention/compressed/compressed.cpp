#include "model/attention/compressed/compressed.h"

#include <algorithm>

#include "core/error.h"
#include "model/attention/compressed/indexer.h"

namespace abyssal {
namespace {

// The mean of min(x, most) as x runs from `first` to `last`.
double mean_up_to(double first, double last, double most) {
  const double knee = std::clamp(most, first, last);
  return ((knee - first) * (first + knee) / 2 + (last - knee) * most) / (last - first);
}

class CompressedAttention final : public AttentionKind {
 public:
  explicit CompressedAttention(CompressedConfig config) : config_(std::move(config)) {}

  std::string_view name() const override { return "csa"; }
  int heads() const override { return config_.heads; }

  std::vector<std::string_view> needs() const override {
    using namespace optional_operation;
    if (config_.candidate_blocks > 0) return {kCompress, kHadamard, kSelect, kSelectInLevels};
    return {kCompress, kHadamard, kSelect};
  }

  void add_weights(const WeightScope& scope, int layer) const override {
    constexpr ShardAxis kHeads = ShardAxis::kHeads;
    const int hidden = config_.hidden_size;
    const int width = config_.head_width;
    const int rank = config_.output_rank;
    const int grouped = config_.output_groups * rank;
    scope.add_input("down", Role::kAttention,
                    {{"wq_a.weight", config_.query_rank, hidden}, {"wkv.weight", width, hidden}});
    scope.vector("query_norm", "q_norm.weight", config_.query_rank);
    scope.vector("record_norm", "kv_norm.weight", width);
    const CompressedLayer& own = config_.layers[layer];
    if (own.makes_entries)
      Compressor::add_weights(scope.within("compressor", "compressor"), config_, own.ratio, width);
    if (own.selects)
      EntryIndexer::add_weights(scope.within("indexer", "indexer").only_ranking(), config_, own);
    scope.add("query_up", Role::kAttention,
              {{"wq_b.weight", config_.query_width(), config_.query_rank, kHeads}});
    scope.add("sinks", Role::kVector, {{"attn_sink", config_.heads, 0, kHeads}});
    scope.per_head("group_output",
                   {"wo_a.weight", grouped, config_.query_width() / config_.output_groups}, rank,
                   {rank, 0, false});
    scope.add("output", Role::kAttention, {{"wo_b.weight", hidden, grouped}}, kHeads);
  }

  // In the order in which CompressedWorkspace::make_block() takes them.
  std::vector<RecordSpec> caches(int layer, CacheFormat format) const override {
    using enum RecordSpec::Kind;
    const CompressedLayer& own = config_.layers[layer];
    const int ratio = own.ratio;
    const int rotary = config_.rope.width;
    const int content = config_.head_width - rotary;
    std::vector<RecordSpec> specs = {
        {kShared, format, 1, content, rotary, 1, config_.window + own.block}};
    specs[0].bidirectional = own.block > 0;
    if (own.makes_entries) {
      specs.push_back({kShared, format, 1, content, rotary, ratio});
      if (ratio > 1) specs.push_back(Compressor::input_cache(ratio, config_.head_width));
    }
    if (own.makes_keys()) {
      // It was trained on 4-bit keys and queries, so integers lose nothing, and are the fastest.
      const CacheFormat keys = format == CacheFormat::kF32 ? format : CacheFormat::kQ8;
      specs.push_back({kIndexKey, keys, 1, config_.index_width, 0, ratio});
      if (!config_.is_v41) specs.push_back(Compressor::input_cache(ratio, config_.index_width));
    }
    for (RecordSpec& spec : specs) spec.page_tokens = CompressedConfig::kTokensInPage;
    return specs;
  }

  std::unique_ptr<AttentionWorkspace> make_workspace(Arena& arena) const override {
    return std::make_unique<CompressedWorkspace>(config_, arena);
  }

  void raise_limits(Limits& limits) const override {
    limits.allow_input(1, std::max(config_.query_rank, config_.head_width));
    limits.allow_input(config_.output_groups, config_.query_width() / config_.output_groups);
    limits.allow_input(config_.output_groups, config_.output_rank);
    limits.allow_input(config_.index_heads, config_.index_width);
  }

  // A rank holds whole groups of heads, and all the caches, the compressors and the indexer.
  std::shared_ptr<const AttentionKind> shard(const Shard& shard) const override {
    require(shard.ranks <= config_.output_groups, "the model has ", config_.output_groups,
            " groups of attention heads, too few for ", shard.ranks, " ranks");
    CompressedConfig config = config_;
    config.heads = held(ShardAxis::kHeads, config_.heads, shard).count;
    config.output_groups = shard.of_count(config_.output_groups).count;
    return std::make_shared<CompressedAttention>(config);
  }

  Range held(ShardAxis /*axis*/, int size, const Shard& shard) const override {
    return shard.of_count(config_.output_groups).times(size / config_.output_groups);
  }

  std::vector<AttentionCost> costs(const Workload& workload) const override {
    const double first = workload.depth;
    const double last = first + workload.tokens;
    const int top_k = config_.index_top_k;
    double keys = 0;
    double scored = 0;
    const double candidates = 1.0 * config_.candidate_blocks * config_.candidate_block_keys;
    for (const CompressedLayer& layer : std::span(config_.layers).first(config_.model_layers)) {
      const int ratio = layer.ratio;
      keys += mean_up_to(first, last, config_.window);
      if (ratio == 0) continue;
      const double entries = mean_keys(workload) / ratio;
      keys += layer.is_sparse ? mean_up_to(first / ratio, last / ratio, top_k) : entries;
      if (!layer.selects || entries <= top_k) continue;
      scored +=
          layer.level == CompressedLayer::Level::kSecond ? std::min(entries, candidates) : entries;
    }
    return {{keys * 2 * config_.query_width(), scored * config_.index_heads * config_.index_width}};
  }

 private:
  CompressedConfig config_;
};

}  // namespace

std::shared_ptr<const AttentionKind> read_compressed_attention(const Fields& fields,
                                                               const ModelConfig& model) {
  return std::make_shared<CompressedAttention>(read_compressed_config(fields, model, false));
}

std::shared_ptr<const AttentionKind> read_shared_compressed_attention(const Fields& fields,
                                                                      const ModelConfig& model) {
  return std::make_shared<CompressedAttention>(read_compressed_config(fields, model, true));
}

}  // namespace abyssal
