#include "model/weight_table.h"

#include <span>
#include <utility>

namespace abyssal {
namespace {

// Adds weights under a prefix of our own names and a prefix of the names on disk.
class Scope {
 public:
  Scope(std::vector<WeightSpec>& table, std::string ours, std::string on_disk)
      : table_(table), ours_(std::move(ours)), on_disk_(std::move(on_disk)) {}

  Scope within(const std::string& ours, const std::string& on_disk) const {
    return {table_, ours_ + ours + ".", on_disk_ + on_disk + "."};
  }

  // The parts, stacked by rows.
  WeightSpec& add(const std::string& name, Role role, std::vector<Part> parts,
                  Cut column_cut = Cut::kNone) const {
    WeightSpec spec{.name = ours_ + name,
                    .role = role,
                    .columns = parts[0].columns,
                    .parts = {},
                    .slice = {},
                    .column_cut = column_cut,
                    .balanced = {}};
    for (Part& part : parts) {
      part.tensor.insert(0, on_disk_);
      spec.rows += part.rows;
    }
    spec.parts = std::move(parts);
    return table_.emplace_back(std::move(spec));
  }

  void vector(const std::string& name, const std::string& tensor, int size) const {
    add(name, Role::kVector, {{tensor, size}});
  }

  // A norm, whose output is read by the first `readers` weights that add_block() adds and by no
  // others.
  template <typename AddBlock>
  void normed(const std::string& name, const std::string& tensor, int size, int readers,
              const AddBlock& add_block) const {
    const size_t norm = table_.size();
    vector(name, tensor, size);
    add_block();
    std::vector<Part> parts;
    for (int i = 1; i <= readers; ++i) {
      parts.insert(parts.end(), table_[norm + i].parts.begin(), table_[norm + i].parts.end());
    }
    for (int i = 0; i <= readers; ++i) table_[norm + i].balanced = parts;
  }

  // `rows` rows of each head of one tensor.
  void per_head(const std::string& name, const Part& part, int rows, const HeadSlice& slice) const {
    WeightSpec& spec = add(name, Role::kLatentUp, {part});
    spec.heads = part.rows / slice.stride;
    spec.rows = rows;
    spec.slice = slice;
    spec.copy = slice.transposed;
    if (slice.transposed) std::swap(spec.rows, spec.columns);
  }

 private:
  std::vector<WeightSpec>& table_;
  std::string ours_;
  std::string on_disk_;
};

// The first two read the same input as attention does.
void add_indexer(const Scope& scope, const ModelConfig& config) {
  const IndexerConfig& indexer = config.indexer;
  scope.add("key", Role::kIndexer, {{"wk.weight", indexer.width, config.hidden_size}});
  scope.add("head_weights", Role::kIndexer,
            {{"weights_proj.weight", indexer.heads, config.hidden_size}});
  scope.vector("key_norm", "k_norm.weight", indexer.width);
  scope.vector("key_bias", "k_norm.bias", indexer.width);
  scope.add("query_up", Role::kIndexer,
            {{"wq_b.weight", indexer.heads * indexer.width, config.latent()->query_rank}});
}

void add_latent_attention(const Scope& scope, const ModelConfig& config, bool indexed) {
  const auto [query_rank, rank, content, value, epsilon] = *config.latent();
  const int hidden = config.hidden_size;
  const int queries = config.heads * (content + config.rope.width);
  const Part keys{"kv_a_proj_with_mqa.weight", rank + config.rope.width, hidden};
  if (query_rank > 0) {
    scope.add("down", Role::kAttention, {{"q_a_proj.weight", query_rank, hidden}, keys});
    if (indexed) add_indexer(scope.within("indexer", "indexer"), config);
    scope.vector("query_norm", "q_a_layernorm.weight", query_rank);
    scope.add("query_up", Role::kAttention,
              {{"q_b_proj.weight", queries, query_rank, Cut::kHeads}});
  } else {
    scope.add("down", Role::kAttention, {{"q_proj.weight", queries, hidden, Cut::kHeads}, keys});
  }
  scope.vector("latent_norm", "kv_a_layernorm.weight", rank);

  if (config.storage.split_latent_up) {
    const Part absorb{"k_b_proj.weight", config.heads * rank, content};
    scope.per_head("key_up", absorb, rank, {rank, 0, true});
    scope.per_head("key_absorb", absorb, rank, {rank, 0, false});
    scope.per_head("value_up", {"v_b_proj.weight", config.heads * value, rank}, value,
                   {value, 0, false});
  } else {
    const Part up{"kv_b_proj.weight", config.heads * (content + value), rank};
    scope.per_head("key_up", up, content, {content + value, 0, false});
    scope.per_head("key_absorb", up, content, {content + value, 0, true});
    scope.per_head("value_up", up, value, {content + value, content, false});
  }
  scope.add("output", Role::kAttention, {{"o_proj.weight", hidden, config.heads * value}},
            Cut::kHeads);
}

void add_grouped_attention(const Scope& scope, const ModelConfig& config) {
  const GroupedAttentionConfig& attention = *config.grouped();
  const int hidden = config.hidden_size;
  const int queries = config.heads * attention.head_width;
  const int keys = attention.kv_heads * attention.head_width;
  scope.add("qkv", Role::kAttention,
            {{"q_proj.weight", queries, hidden, Cut::kHeads},
             {"k_proj.weight", keys, hidden, Cut::kKeyHeads},
             {"v_proj.weight", keys, hidden, Cut::kKeyHeads}});
  if (attention.qkv_bias) {
    scope.add("qkv_bias", Role::kVector,
              {{"q_proj.bias", queries, 0, Cut::kHeads},
               {"k_proj.bias", keys, 0, Cut::kKeyHeads},
               {"v_proj.bias", keys, 0, Cut::kKeyHeads}});
  }
  if (attention.qk_norm) {
    scope.vector("query_norm", "q_norm.weight", attention.head_width);
    scope.vector("key_norm", "k_norm.weight", attention.head_width);
  }
  scope.add("output", Role::kAttention, {{"o_proj.weight", hidden, queries}}, Cut::kHeads);
  if (attention.output_bias) scope.vector("output_bias", "o_proj.bias", hidden);
}

void add_mlp(const Scope& scope, Role role, int hidden, int width, int expert = 0) {
  const Cut cut = role == Role::kRoutedExpert ? Cut::kExpertWidth : Cut::kWidth;
  scope.add("gate", role, {{"gate_proj.weight", width, hidden, cut}}).expert = expert;
  scope.add("up", role, {{"up_proj.weight", width, hidden, cut}}).expert = expert;
  scope.add("down", role, {{"down_proj.weight", hidden, width}}, cut).expert = expert;
}

void add_moe(const Scope& scope, const MoeConfig& moe, int hidden) {
  scope.add("router", Role::kRouter, {{"gate.weight", moe.experts, hidden}});
  if (moe.router_bias) scope.vector("router_bias", "gate.e_score_correction_bias", moe.experts);
  if (moe.shared_width > 0)
    add_mlp(scope.within("shared", "shared_experts"), Role::kMlp, hidden, moe.shared_width);
  for (int expert = 0; expert < moe.experts; ++expert) {
    const std::string name = "experts." + std::to_string(expert);
    add_mlp(scope.within(name, name), Role::kRoutedExpert, hidden, moe.expert_width, expert);
  }
}

void add_layer(const Scope& layer, const ModelConfig& config, int index) {
  const int hidden = config.hidden_size;
  const bool indexed = config.is_indexed(index);
  layer.normed("attention_norm", "input_layernorm.weight", hidden, indexed ? 3 : 1, [&] {
    if (config.latent() != nullptr) {
      add_latent_attention(layer.within("attention", "self_attn"), config, indexed);
    } else {
      add_grouped_attention(layer.within("attention", "self_attn"), config);
    }
  });
  const Scope mlp = layer.within("mlp", "mlp");
  const std::string mlp_norm = "post_attention_layernorm.weight";
  if (config.is_moe(index)) {
    layer.vector("mlp_norm", mlp_norm, hidden);
    add_moe(mlp, config.moe, hidden);
  } else {
    layer.normed("mlp_norm", mlp_norm, hidden, 2,
                 [&] { add_mlp(mlp, Role::kMlp, hidden, config.dense_width); });
  }
}

// Some checkpoints repeat the embedding and the head here. The model's own are used.
void add_draft_layer(const Scope& layer, const ModelConfig& config) {
  const int hidden = config.hidden_size;
  layer.vector("embedding_norm", "enorm.weight", hidden);
  layer.vector("state_norm", "hnorm.weight", hidden);
  layer.add("join", Role::kDraftJoin, {{"eh_proj.weight", hidden, 2 * hidden}}, Cut::kWidth);
  add_layer(layer, config, config.layers());
  layer.vector("norm", "shared_head.norm.weight", hidden);
}

}  // namespace

std::vector<WeightSpec> weight_table(const ModelConfig& config) {
  std::vector<WeightSpec> table;
  const Scope top(table, "", "");
  const int hidden = config.hidden_size;
  top.add("embedding", Role::kEmbedding,
          {{"model.embed_tokens.weight", config.vocab_size, hidden, Cut::kWidth}});
  for (int index = 0; index < config.layers(); ++index) {
    const std::string name = "layers." + std::to_string(index);
    add_layer(top.within(name, "model." + name), config, index);
  }
  top.vector("norm", "model.norm.weight", hidden);
  if (!config.tied_head)
    top.add("head", Role::kHead, {{"lm_head.weight", config.vocab_size, hidden, Cut::kWidth}});
  if (config.draft_layer) {
    const size_t first = table.size();
    add_draft_layer(top.within("draft", "model.layers." + std::to_string(config.layers())), config);
    for (WeightSpec& spec : std::span(table).subspan(first)) spec.draft = true;
  }
  return table;
}

}  // namespace abyssal
