#include "model/attention/gqa.h"

#include <cmath>

#include "checkpoint/json.h"
#include "model/attention/kind.h"
#include "model/attention/rope.h"

namespace abyssal {
namespace {

struct GqaConfig {
  int layers = 0;
  int hidden_size = 0;
  int heads = 0;
  int kv_heads = 0;
  int head_width = 0;
  float norm_epsilon = 0;
  bool qkv_bias = false;
  bool output_bias = false;
  bool qk_norm = false;
  RopeConfig rope;
};

struct GqaWorkspace final : AttentionWorkspace {
  GqaWorkspace(const GqaConfig& config, Arena& arena)
      : config(config),
        rope(config.rope, arena),
        qkv(arena.per_row((config.heads + 2 * config.kv_heads) * config.head_width)),
        attended(arena.per_row(config.heads * config.head_width)) {}

  std::unique_ptr<AttentionBlock> make_block(int layer, const Loader& weights,
                                             std::span<KvCache* const> caches) override;
  void prepare(Device& device, const PaddedBatch& batch) override { rope.prepare(device, batch); }

  GqaConfig config;
  RopeTable rope;
  Tensor qkv;  // [queries | keys | values].
  Tensor attended;
};

class GqaBlock final : public AttentionBlock {
 public:
  GqaBlock(const GqaWorkspace& workspace, const Loader& weights, KvCache& cache)
      : workspace_(workspace),
        config_(workspace.config),
        cache_(cache),
        qkv_(weights.projections("qkv")),
        qkv_bias_(weights.vector_if(config_.qkv_bias, "qkv_bias")),
        query_norm_(weights.vector_if(config_.qk_norm, "query_norm")),
        key_norm_(weights.vector_if(config_.qk_norm, "key_norm")),
        output_(weights.matrix("output")),
        output_bias_(weights.vector_if(config_.output_bias, "output_bias")) {}

  void write_kv(const Pass& pass, const Norm& input) override {
    Operations& ops = pass.ops;
    const Tensor qkv = workspace_.qkv.first_rows(input.x.rows);
    qkv_.apply(ops, input, qkv);
    if (config_.qkv_bias) ops.add(qkv_bias_.view().repeat_row(qkv.rows), 1, qkv);
    ops.rotate_and_cache(
        cache_, {.queries = {heads_of(qkv, 0, config_.heads), query_norm_.view()},
                 .keys = {heads_of(qkv, config_.heads, config_.kv_heads), key_norm_.view()},
                 .values = heads_of(qkv, config_.heads + config_.kv_heads, config_.kv_heads),
                 .angles = workspace_.rope.angles(),
                 .layout = config_.rope.layout,
                 .epsilon = config_.norm_epsilon});
  }

  void forward(const Pass& pass, const Norm& input, Tensor out) override {
    write_kv(pass, input);
    Operations& ops = pass.ops;
    const Tensor queries = heads_of(workspace_.qkv.first_rows(out.rows), 0, config_.heads);
    const Tensor attended = workspace_.attended.first_rows(out.rows);
    const auto scale = static_cast<float>(1 / std::sqrt(config_.head_width));
    ops.attend(cache_, pass.segments, {queries, {}, scale}, attended.split_heads(config_.heads));
    ops.linear(attended, *output_, out);
    if (config_.output_bias) ops.add(output_bias_.view().repeat_row(out.rows), 1, out);
  }

 private:
  Tensor heads_of(Tensor qkv, int first, int count) const {
    return qkv.columns(first * config_.head_width, count * config_.head_width).split_heads(count);
  }

  const GqaWorkspace& workspace_;
  const GqaConfig& config_;
  KvCache& cache_;
  Projections qkv_;
  Owned<float> qkv_bias_;
  Owned<float> query_norm_;
  Owned<float> key_norm_;
  std::unique_ptr<Matrix> output_;
  Owned<float> output_bias_;
};

std::unique_ptr<AttentionBlock> GqaWorkspace::make_block(int /*layer*/, const Loader& weights,
                                                         std::span<KvCache* const> caches) {
  return std::make_unique<GqaBlock>(*this, weights, *caches[0]);
}

class Gqa final : public AttentionKind {
 public:
  explicit Gqa(GqaConfig config) : config_(std::move(config)) {}

  std::string_view name() const override { return "gqa"; }
  int heads() const override { return config_.heads; }

  void add_weights(const WeightScope& scope, int /*layer*/) const override {
    using enum ShardAxis;
    const int hidden = config_.hidden_size;
    const int queries = config_.heads * config_.head_width;
    const int keys = config_.kv_heads * config_.head_width;
    scope.add_input("qkv", Role::kAttention,
                    {{"q_proj.weight", queries, hidden, kHeads},
                     {"k_proj.weight", keys, hidden, kKeyHeads},
                     {"v_proj.weight", keys, hidden, kKeyHeads}});
    if (config_.qkv_bias) {
      scope.add("qkv_bias", Role::kVector,
                {{"q_proj.bias", queries, 0, kHeads},
                 {"k_proj.bias", keys, 0, kKeyHeads},
                 {"v_proj.bias", keys, 0, kKeyHeads}});
    }
    if (config_.qk_norm) {
      scope.vector("query_norm", "q_norm.weight", config_.head_width);
      scope.vector("key_norm", "k_norm.weight", config_.head_width);
    }
    scope.add("output", Role::kAttention, {{"o_proj.weight", hidden, queries}}, kHeads);
    if (config_.output_bias) scope.vector("output_bias", "o_proj.bias", hidden);
  }

  std::vector<RecordSpec> caches(int /*layer*/, CacheFormat format) const override {
    const int width = config_.head_width;
    return {{RecordSpec::Kind::kKeyValue, format, config_.kv_heads, width, width}};
  }

  std::unique_ptr<AttentionWorkspace> make_workspace(Arena& arena) const override {
    return std::make_unique<GqaWorkspace>(config_, arena);
  }

  void raise_limits(Limits& limits) const override {
    limits.allow_input(config_.heads, config_.head_width);
  }

  std::shared_ptr<const AttentionKind> shard(const Shard& shard) const override {
    const Heads own = heads_in(shard);
    GqaConfig config = config_;
    config.heads = own.queries.count;
    config.kv_heads = own.keys.count;
    config.output_bias &= shard.rank == 0;  // It must enter the sum once.
    return std::make_shared<Gqa>(config);
  }

  Range held(ShardAxis axis, int size, const Shard& shard) const override {
    const Heads own = heads_in(shard);
    return axis == ShardAxis::kHeads ? own.queries.times(size / config_.heads)
                                     : own.keys.times(size / config_.kv_heads);
  }

  std::vector<AttentionCost> costs(const Workload& workload) const override {
    return {{mean_keys(workload) * config_.layers * config_.heads * 2 * config_.head_width}};
  }

 private:
  struct Heads {
    Range queries;
    Range keys;
  };

  // Queries stay with their keys. With more ranks than key heads, several hold the same one and
  // share out its queries.
  Heads heads_in(const Shard& shard) const {
    const int group = config_.heads / config_.kv_heads;
    if (shard.ranks <= config_.kv_heads) {
      const Range keys = shard.of_count(config_.kv_heads);
      return {keys.times(group), keys};
    }
    for (int key = 0;; ++key) {
      const Range holders = Shard{key, config_.kv_heads}.of_count(shard.ranks);
      if (!holders.contains(shard.rank)) continue;
      const Range queries = Shard{shard.rank - holders.first, holders.count}.of_count(group);
      return {{key * group + queries.first, queries.count}, {key, 1}};
    }
  }

  GqaConfig config_;
};

GqaConfig read_gqa_config(const Fields& fields, const ModelConfig& model) {
  fields.refuse_flag("use_sliding_window");
  GqaConfig config;
  config.layers = model.layers();
  config.hidden_size = model.hidden_size;
  config.norm_epsilon = model.norm_epsilon;
  config.heads = fields.integer("num_attention_heads", 1, kMaxHeads);
  config.kv_heads = fields.integer("num_key_value_heads", 1, config.heads, config.heads);
  if (config.heads % config.kv_heads != 0)
    fields.reject("num_key_value_heads", "must divide num_attention_heads");
  config.qkv_bias = config.output_bias = fields.flag("attention_bias");
  config.head_width = read_rotary_width(fields, "head_dim", model.hidden_size / config.heads);
  config.rope = read_rope(fields, model, config.head_width, RopeLayout::kHalfSplit);
  return config;
}

}  // namespace

std::shared_ptr<const AttentionKind> read_gqa(const Fields& fields, const ModelConfig& model) {
  return std::make_shared<Gqa>(read_gqa_config(fields, model));
}

std::shared_ptr<const AttentionKind> read_qwen2_gqa(const Fields& fields,
                                                    const ModelConfig& model) {
  GqaConfig config = read_gqa_config(fields, model);
  config.qkv_bias = true;
  config.output_bias = false;
  return std::make_shared<Gqa>(config);
}

std::shared_ptr<const AttentionKind> read_qwen3_gqa(const Fields& fields,
                                                    const ModelConfig& model) {
  GqaConfig config = read_gqa_config(fields, model);
  config.qk_norm = true;
  return std::make_shared<Gqa>(config);
}

}  // namespace abyssal
