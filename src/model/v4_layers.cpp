#include "model/v4_layers.h"

#include <algorithm>
#include <utility>

#include "backend/batch.h"
#include "checkpoint/json.h"
#include "core/error.h"
#include "model/engram/hash.h"
#include "model/moe_config.h"

namespace abyssal {
namespace {

constexpr int kMaxEngramLayers = 16;
constexpr int kMaxEngramHeads = 64;
constexpr int kMaxDsparkLayers = 8;

void read_streams(const Fields& fields, ModelConfig& config) {
  config.residual = {fields.integer("hc_mult", 2, kMaxStreams),
                     fields.integer("hc_sinkhorn_iters", 1, 1000),
                     static_cast<float>(fields.number("hc_eps", 0, 1)), config.norm_epsilon};
}

// `tap_shift` is 1 if it takes the streams after the layers that the config names.
void read_dspark(const Fields& fields, int layers, int tap_shift, ModelConfig& config) {
  // A GGUF file of a later release may have been given April's draft layer.
  const bool grafted = fields.has("gguf") && fields.object("gguf").flag("draft_layer");
  if (fields.integer("dspark_block_size", 0, INT32_MAX, 0) == 0 || grafted) return;

  DsparkConfig& dspark = config.dspark.emplace();
  const MoeConfig& moe = config.moe;
  const std::string key = "dspark_target_layer_ids";
  const std::vector<int> targets = read_layer_ids(fields, key, config.layers());
  const int block = fields.integer("dspark_block_size", 1, INT32_MAX);
  const int experts = fields.integer("dspark_n_routed_experts", 1, INT32_MAX, moe.experts);
  const int chosen = fields.integer("dspark_num_experts_per_tok", 1, experts,
                                    std::min(moe.experts_per_token, experts));
  // The model runs without it if it was cut short, if its converter dropped it, or past our limits.
  const bool is_whole =
      layers > 0 && !targets.empty() && targets.size() == fields.integers(key, 0, INT32_MAX).size();
  const bool fits = std::max<int64_t>(layers, std::ssize(targets)) <= kMaxDsparkLayers &&
                    block < kMaxDecodeRows && experts <= moe.experts &&
                    chosen <= moe.experts_per_token;
  if (!is_whole || !fits) return;
  dspark = {.block = block,
            .layers = layers,
            .taps = targets,
            .noise = fields.integer("dspark_noise_token_id", 0, config.vocab_size - 1),
            .markov_rank = fields.integer("dspark_markov_rank", 1, kMaxHidden),
            .experts = experts,
            .experts_per_token = chosen};
  for (int& tap : dspark.taps) tap += tap_shift;
}

// A GGUF file spells out its hashes. If those were others, its tables would give wrong rows.
void check_stated_hashes(const Fields& stated, const std::vector<NgramHash>& hashes) {
  std::vector<int64_t> multipliers;
  std::vector<int64_t> primes;
  std::vector<int64_t> offsets;
  int64_t offset = 0;
  for (const NgramHash& hash : hashes) {
    multipliers.insert(multipliers.end(), hash.multipliers.begin(), hash.multipliers.end());
    if (!stated.flag("engram_joined")) offset = 0;
    for (const int32_t prime : hash.primes) {
      primes.push_back(prime);
      offsets.push_back(std::exchange(offset, offset + prime));
    }
  }
  for (const auto& [key, ours] : {std::pair{"engram_primes", &primes},
                                  {"engram_offsets", &offsets},
                                  {"engram_multipliers", &multipliers}}) {
    if (!stated.has(key)) continue;
    const std::vector<int64_t> theirs = stated.integers(key, 0, INT64_MAX / 2);
    // There are more of theirs if the model was cut short.
    const auto other = std::ranges::mismatch(*ours, theirs).in1;
    if (other != ours->end())
      stated.reject(key, concat("V4.1's hash has ", *other, " at index ", other - ours->begin()));
  }
}

void read_engram(const Fields& fields, ModelConfig& config) {
  EngramConfig& engram = config.engram;
  engram.layers = read_layer_ids(fields, "engram_layer_ids", config.layers());
  if (engram.layers.empty()) return;
  if (std::ssize(engram.layers) > kMaxEngramLayers)
    fields.reject("engram_layer_ids", concat("may name up to ", kMaxEngramLayers, " layers"));
  engram.longest = fields.integer("engram_max_ngram_size", 2, kMaxLookback + 1);
  engram.heads = fields.integer("engram_n_heads", 1, kMaxEngramHeads);
  engram.head_width = fields.integer("engram_head_dim", 1, kMaxHidden / engram.rows_per_token());
  engram.least_buckets =
      fields.integer("engram_vocab_size", 2, INT32_MAX / 2 / engram.rows_per_token());
  engram.classes = fields.integer("engram_compressed_vocab_size", 1, config.vocab_size);
  engram.pad = fields.integer("engram_pad_token_id", 0, config.vocab_size - 1);

  const std::string key = "engram_num_embeddings";
  const std::vector<int64_t> rows = fields.integers(key, 1, INT32_MAX);
  if (rows.size() < engram.layers.size()) fields.reject(key, "must have an entry for every table");
  const std::vector<NgramHash> hashes = ngram_hashes(engram);
  if (fields.has("gguf")) check_stated_hashes(fields.object("gguf"), hashes);
  for (const NgramHash& hash : hashes) {
    const int64_t given = rows[engram.table_rows.size()];
    if (given < hash.rows()) fields.reject(key, concat("a table needs ", hash.rows(), " rows"));
    engram.table_rows.push_back(static_cast<int>(given));
  }
}

}  // namespace

std::vector<int> read_layer_ids(const Fields& fields, const std::string& key, int layers) {
  const std::vector<int64_t> ids = fields.integers(key, 0, INT32_MAX);
  if (std::ranges::adjacent_find(ids, std::greater_equal()) != ids.end())
    fields.reject(key, "must be in rising order");
  return {ids.begin(), std::ranges::lower_bound(ids, layers)};
}

void read_v4_layers(const Fields& fields, ModelConfig& config) {
  read_v4_experts(fields, config);
  read_streams(fields, config);
  // Flash-0731 still says that it has one draft layer. Only the ratios tell.
  const auto ratios = static_cast<int>(fields.integers("compress_ratios", 0, INT32_MAX).size());
  read_dspark(fields, ratios - config.layers(), 1, config);
}

void read_v41_layers(const Fields& fields, ModelConfig& config) {
  fields.integer("num_hash_layers", 0, 0);
  fields.number("gate_temp", 1, 1, 1);
  read_v4_experts(fields, config);
  read_streams(fields, config);
  config.shifted_reads = true;
  read_engram(fields, config);
  read_dspark(fields, fields.integer("num_nextn_predict_layers", 0, INT32_MAX, 0), 0, config);
}

}  // namespace abyssal
