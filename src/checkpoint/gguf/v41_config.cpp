#include "checkpoint/gguf/v41_config.h"

#include <algorithm>
#include <numeric>

#include "checkpoint/gguf/tensor_names.h"
#include "checkpoint/gguf/v41_layout.h"
#include "checkpoint/gguf/v4_config.h"
#include "checkpoint/json.h"
#include "core/error.h"

namespace abyssal::gguf {
namespace {

using Json = nlohmann::json;

constexpr int kMostHashTerms = 1 << 16;  // parse_config() has the real limits.
constexpr int kFlashLayers = 40;
constexpr int kFlashCandidateLayer = 20;

// config.json's key, llama.cpp's, and that of vcruz305's later files.
constexpr const char* kCandidateKeys[][3] = {
    {"candidate_source_layer_id", "deepseek41.attention.indexer.candidate_source_layer",
     "deepseek41.attention.candidate_source_layer_id"},
    {"candidate_topk_blocks", "deepseek41.attention.indexer.candidate_top_k_blocks",
     "deepseek41.attention.candidate_topk_blocks"},
    {"candidate_block_size", "deepseek41.attention.indexer.candidate_block_size",
     "deepseek41.attention.candidate_block_size"},
};

std::vector<int64_t> layers_with(const Archive& archive, const char* published) {
  std::vector<int64_t> layers;
  for (int layer = 0; archive.has_under(concat("blk.", layer, '.')); ++layer) {
    if (layer_has(archive, layer, published)) layers.push_back(layer);
  }
  return layers;
}

// A key must agree with the tensors, so that none goes unused. Without one, they tell.
std::vector<int64_t> listed_layers(const Archive& archive, const Fields& keys,
                                   const std::string& key, const char* published,
                                   bool may_be_absent = true) {
  std::vector<int64_t> shown = layers_with(archive, published);
  if ((keys.has(key) || !may_be_absent) && keys.integers(key, 0, INT32_MAX) != shown) {
    const std::string example = address_of(concat("layers.0.", published), archive).tensor;
    keys.reject(key, concat("the blocks with ", quote(example.substr(sizeof "blk.0")), " are ",
                            quote(Json(shown).dump())));
  }
  return shown;
}

void add_sources(const Archive& archive, const Fields& keys, const std::string& entries_key,
                 const std::string& selections_key, const std::string& ratios_key, Json& config) {
  const std::vector<int64_t> ratios = keys.integers(ratios_key, 0, 2);
  for (const int64_t layer : layers_with(archive, "attn.compressor.wgate")) {
    if (layer >= std::ssize(ratios) || ratios[layer] != 2)
      keys.reject(ratios_key, concat("blk.", layer, " has the tensors of 2:1"));
  }
  config["compress_ratios"] = ratios;
  config["kv_source_layer_ids"] = listed_layers(archive, keys, entries_key, "attn.compressor.wkv");
  config["index_source_layer_ids"] =
      listed_layers(archive, keys, selections_key, "attn.indexer.wq_b");
}

void add_candidates(const Archive& archive, const Fields& keys, int layers, Json& config) {
  for (const int spelling : {1, 2}) {
    if (!keys.has(kCandidateKeys[0][spelling])) continue;
    if (keys.integer(kCandidateKeys[0][spelling], -1, layers - 1) < 0) return;
    for (const auto& names : kCandidateKeys)
      config[names[0]] = keys.integer(names[spelling], 0, INT32_MAX);
    return;
  }
  // llama.cpp's converter leaves them out if there is no such level, and vcruz305's first one
  // always. Both releases of Flash have this layer, and the family's default sizes.
  if (v41_layout(archive).table.empty()) return;
  if (layers != kFlashLayers || !layer_has(archive, kFlashCandidateLayer, "attn.compressor.wkv"))
    keys.reject(kCandidateKeys[0][2], "only a file of V4.1-Flash may leave it out");
  config[kCandidateKeys[0][0]] = kFlashCandidateLayer;
}

// Of a key whose value the model derives too, and compares.
std::vector<int64_t> hash_terms(const Fields& keys, const std::string& key, int64_t count,
                                int64_t most) {
  std::vector<int64_t> terms = keys.integers(key, 0, most);
  if (std::ssize(terms) != count || count > kMostHashTerms)
    keys.reject(key, concat("must have ", count, " entries, and at most ", kMostHashTerms));
  return terms;
}

void add_token_classes(const Fields& keys, const V41Layout& layout, Json& config) {
  const std::vector<int64_t> classes = keys.integers(kTokenMapKey, 0, INT32_MAX - 1);
  if (classes.empty())
    keys.reject(kTokenMapKey,
                "Engram needs it, and only the earliest files lack it: get a newer one");
  config["engram_compressed_vocab_size"] = std::ranges::max(classes) + 1;
  if (layout.pad_class.empty()) {
    config["engram_pad_token_id"] =
        keys.integer("deepseek41.engram.pad_token_id", 0, static_cast<int>(classes.size()) - 1);
    return;
  }
  const auto token = std::ranges::find(classes, keys.integer(layout.pad_class, 0, INT32_MAX));
  if (token == classes.end()) keys.reject(layout.pad_class, "no token has that class");
  config["engram_pad_token_id"] = token - classes.begin();
}

// `sizes` has them under config.json's keys, if the layout has none of its own.
void add_engram(const Archive& archive, const Fields& sizes, Json& config) {
  const Fields keys(archive.keys(), archive.name());
  const V41Layout& layout = v41_layout(archive);
  const std::vector<int64_t> layers =
      listed_layers(archive, keys, layout.layers, "engram.wkv", false);
  config["engram_layer_ids"] = layers;
  if (layers.empty()) return;
  add_token_classes(keys, layout, config);

  const auto size = [&](const char* ours, const std::string& theirs, int least) {
    const int value = sizes.integer(theirs.empty() ? ours : theirs, least, kMostHashTerms);
    config[ours] = value;
    return int64_t{value};
  };
  size("engram_head_dim", layout.head_width, 1);
  const int64_t longest = size("engram_max_ngram_size", layout.longest, 2);
  const int64_t each = (longest - 1) * size("engram_n_heads", layout.heads, 1);
  const int64_t tables = std::ssize(layers);
  const std::vector<int64_t> primes = hash_terms(keys, layout.primes, tables * each, INT32_MAX);
  config["engram_vocab_size"] = primes.front();
  Json& rows = config["engram_num_embeddings"] = Json::array();
  for (auto first = primes.begin(); first != primes.end(); first += each)
    rows.push_back(std::reduce(first, first + each));

  Json& stated = config["gguf"];
  stated["engram_primes"] = primes;
  stated["engram_multipliers"] =
      hash_terms(keys, layout.multipliers, tables * longest, INT64_MAX / 2);
  if (!layout.offsets.empty())
    stated["engram_offsets"] = hash_terms(keys, layout.offsets, tables * each, INT32_MAX);
  stated["engram_joined"] = layout.table.empty();
}

}  // namespace

void add_v41_config(const Archive& archive, int layers, Json& config) {
  const Fields keys(archive.keys(), archive.name());
  add_v4_sizes(archive, layers, config);
  keys.integer("deepseek41.hash_layer_count", 0, 0, 0);
  config["model_type"] = "deepseek_v41";
  add_sources(archive, keys, "deepseek41.attention.kv_source_layers",
              "deepseek41.attention.indexer.source_layers", "deepseek41.attention.compress_ratios",
              config);
  add_candidates(archive, keys, layers, config);
  add_engram(archive, keys, config);
}

Json v41_config_of_ds4(const Archive& archive) {
  const std::string origin = "'deepseek41.config' in " + archive.name();
  const Json whole =
      parse_json_object(Fields(archive.keys(), archive.name()).text("deepseek41.config"), origin);
  const Fields text = Fields(whole, origin).object("text_config");
  Json config = text.json();
  // The first three would be taken for a wrapper, for the tensors' types and for our own findings.
  for (const char* key : {"text_config", "quantization_config", "gguf", "rope_scaling"})
    config.erase(key);
  config.update({{"model_type", "deepseek_v41"}, {"num_nextn_predict_layers", 0}});
  if (text.has("rope_scaling")) {
    const Fields scaling = text.object("rope_scaling");
    config["rope_scaling"] = scaling.json();
    config["rope_scaling"]["type"] = scaling.text(scaling.has("type") ? "type" : "rope_type");
  }
  const int layers = text.integer("num_hidden_layers", 1, INT32_MAX);
  if (archive.has_under(concat("blk.", layers, '.')))
    text.reject("num_hidden_layers", concat("there are tensors named blk.", layers));
  add_sources(archive, text, "kv_source_layer_ids", "index_source_layer_ids", "compress_ratios",
              config);
  add_engram(archive, text, config);
  return config;
}

}  // namespace abyssal::gguf
