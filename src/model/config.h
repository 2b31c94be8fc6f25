// A checkpoint's config.json and generation_config.json, checked and with every default filled in.
#pragma once

#include <cmath>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "abyssal/request.h"
#include "backend/specs.h"
#include "checkpoint/storage.h"
#include "weights/shard.h"

namespace abyssal {

class AttentionKind;
class Fields;

constexpr int kMaxContext = 1 << 24;  // Positions are exact in float32 up to here.

// Far above any published model, and low enough that no product of them overflows.
constexpr int kMaxLayers = 512;
constexpr int kMaxHidden = 1 << 16;
constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxVocab = 1 << 22;
constexpr int kMaxHeads = 512;
constexpr int kMaxHeadWidth = 2048;
constexpr int kMaxExperts = 4096;
constexpr int kMaxExpertsInAll = 1 << 17;

struct MoeConfig {
  int experts = 0;
  int experts_per_token = 0;
  int expert_width = 0;
  int shared_width = 0;  // All shared experts are stored as one MLP.
  RouterSpec router;
  bool router_bias = false;
  int hashed_layers = 0;  // The first so many choose by token id, from a table, and have no bias.
  float swiglu_limit = INFINITY;
  bool trained_in_fp4 = false;
};

// V4.1's memory of n-grams. See model/engram.
struct EngramConfig {
  std::vector<int> layers;  // It comes before each of these. Rising; empty: there is none.
  std::vector<int> table_rows;
  int longest = 0;  // It looks up the n-grams from 2 tokens to so many,
  int heads = 0;    // each with this many hash functions.
  int head_width = 0;
  int least_buckets = 0;  // Of a hash function.
  int classes = 0;        // Of tokens.
  Token pad = 0;          // Stands for the tokens before the first.

  int rows_per_token() const { return (longest - 1) * heads; }  // In each layer.
  int width() const { return rows_per_token() * head_width; }
};

// A drafter that guesses a block of tokens in one pass. See model/dspark.h.
struct DsparkConfig {
  int block = 0;
  int layers = 0;
  std::vector<int> taps;  // It reads the streams before these layers, or with layers() at the end.
  Token noise = 0;
  int markov_rank = 0;
  int experts = 0;
  int experts_per_token = 0;
};

// What a family's checkpoints call the tensors outside attention.
struct TensorNames {
  std::string_view embedding, layers, norm, head;
  std::string_view attention_norm, attention, mlp_norm, mlp;
  std::string_view router_bias, gate, up, down;
  std::string_view draft_layer;  // Empty: it is numbered as one more of `layers`.
  std::string_view draft_norm;
  std::string_view markov_embedding = {}, markov_head = {};  // DSpark's.
};

struct ModelConfig {
  std::string model_type;
  int vocab_size = 0;
  int hidden_size = 0;
  int dense_width = 0;  // 0: every layer has experts.
  int max_positions = 0;
  float norm_epsilon = 0;
  bool tied_head = false;
  std::vector<bool> layer_is_moe;
  // Whether it drafts: with DSpark if it has that, or else with one layer of multi-token prediction
  // (MTP). Their layers are numbered from layers() on.
  bool draft_layer = false;
  std::optional<DsparkConfig> dspark;
  std::shared_ptr<const AttentionKind> attention;
  MoeConfig moe;
  StreamSpec residual;
  bool shifted_reads = false;  // A branch reads the streams with the mix of the one before.
  EngramConfig engram;
  const TensorNames* names = nullptr;
  StorageConfig storage;
  std::set<Token> stop_tokens;
  Sampling sampling;
  Shard shard;  // The attention and the widths above are then those of this rank alone.

  int layers() const { return static_cast<int>(layer_is_moe.size()); }
  bool uses_mtp() const { return draft_layer && !dspark; }
  bool uses_dspark() const { return draft_layer && dspark; }
  int draft_layers() const { return dspark ? dspark->layers : 1; }  // Used or not.
  int all_layers() const { return layers() + (draft_layer ? draft_layers() : 0); }
  int moe_layers() const { return static_cast<int>(std::ranges::count(layer_is_moe, true)); }
  bool is_moe(int layer) const { return layer >= layers() || layer_is_moe[layer]; }
  MoeConfig moe_of(int layer) const;
  bool has_streams() const { return residual.streams > 1; }
  int stream_width() const { return residual.streams * hidden_size; }
  // With shifted reads a row of the stream ends in the last mix, which so goes wherever the row
  // does.
  int row_width() const {
    return stream_width() + (shifted_reads ? padded_width(residual.mix_width()) : 0);
  }
};

const TensorNames& usual_tensor_names();  // Those of transformers.

// What a `model_type` stands for.
struct Family {
  std::string_view model_type;
  // Called after read_layers.
  std::shared_ptr<const AttentionKind> (*read_attention)(const Fields& fields,
                                                         const ModelConfig& model);
  // Whatever else its layers have, such as experts. Null: a dense MLP and a plain residual.
  void (*read_layers)(const Fields& fields, ModelConfig& model);
  // JSON objects with what an absent key means, which differs by family. Later ones count.
  std::vector<std::string_view> defaults;
  const TensorNames* names = &usual_tensor_names();
};

const std::vector<Family>& published_families();

// `origin` names the text in errors.
ModelConfig parse_config(std::string_view text, const std::string& origin,
                         std::span<const Family> families = published_families());
void apply_generation_config(std::string_view text, const std::string& origin, ModelConfig& config);

}  // namespace abyssal
