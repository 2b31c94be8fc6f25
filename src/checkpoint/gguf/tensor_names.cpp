#include "checkpoint/gguf/tensor_names.h"

#include <algorithm>
#include <cstring>
#include <span>

#include "checkpoint/gguf/v41_layout.h"
#include "core/error.h"

namespace abyssal::gguf {
namespace {

using Name = std::pair<std::string_view, std::string_view>;

// Published names and GGUF's, without their layer and their ending.
constexpr Name kNames[] = {
    {"model.embed_tokens", "token_embd"},
    {"model.norm", "output_norm"},
    {"lm_head", "output"},
    {"input_layernorm", "attn_norm"},
    {"post_attention_layernorm", "ffn_norm"},
    {"self_attn.q_proj", "attn_q"},
    {"self_attn.k_proj", "attn_k"},
    {"self_attn.v_proj", "attn_v"},
    {"self_attn.o_proj", "attn_output"},
    {"self_attn.q_norm", "attn_q_norm"},
    {"self_attn.k_norm", "attn_k_norm"},
    {"self_attn.q_a_proj", "attn_q_a"},
    {"self_attn.q_a_layernorm", "attn_q_a_norm"},
    {"self_attn.q_b_proj", "attn_q_b"},
    {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
    {"self_attn.kv_a_layernorm", "attn_kv_a_norm"},
    {"self_attn.kv_b_proj", "attn_kv_b"},
    {"self_attn.k_b_proj", "attn_k_b"},
    {"self_attn.v_b_proj", "attn_v_b"},
    {"self_attn.indexer.wk", "indexer.attn_k"},
    {"self_attn.indexer.wq_b", "indexer.attn_q_b"},
    {"self_attn.indexer.k_norm", "indexer.k_norm"},
    {"self_attn.indexer.weights_proj", "indexer.proj"},
    {"mlp.gate_proj", "ffn_gate"},
    {"mlp.up_proj", "ffn_up"},
    {"mlp.down_proj", "ffn_down"},
    {"mlp.gate", "ffn_gate_inp"},
    {"mlp.shared_experts.gate_proj", "ffn_gate_shexp"},
    {"mlp.shared_experts.up_proj", "ffn_up_shexp"},
    {"mlp.shared_experts.down_proj", "ffn_down_shexp"},
    {"gate_proj", "ffn_gate_exps"},
    {"up_proj", "ffn_up_exps"},
    {"down_proj", "ffn_down_exps"},
    {"eh_proj", "nextn.eh_proj"},
    {"enorm", "nextn.enorm"},
    {"hnorm", "nextn.hnorm"},
    {"shared_head.norm", "nextn.shared_head_norm"},
};

// What else may be there. A draft layer's copies of the embedding and the head go unused.
constexpr std::string_view kOtherTensors[] = {"attn_q.bias",
                                              "attn_k.bias",
                                              "attn_v.bias",
                                              "attn_output.bias",
                                              "indexer.k_norm.bias",
                                              "exp_probs_b.bias",
                                              "ffn_gate_up_exps.weight",
                                              "rope_freqs.weight",
                                              "nextn.embed_tokens.weight",
                                              "nextn.shared_head_head.weight"};

// The same for V4, with ".weight" left off both. Of the rows for one name, the first that a file
// has counts. Later ones are those of converters before llama.cpp's.
constexpr Name kV4Names[] = {
    {"embed", "token_embd"},
    {"head", "output"},
    {"norm", "output_norm"},
    {"hc_head_fn", "output_hc_fn"},
    {"hc_head_fn", "hc_head_fn"},
    {"hc_head_base", "output_hc_base"},
    {"hc_head_base", "hc_head_base"},
    {"hc_head_scale", "output_hc_scale"},
    {"hc_head_scale", "hc_head_scale"},
    {"hc_attn_fn", "hc_attn_fn"},
    {"hc_attn_base", "hc_attn_base"},
    {"hc_attn_scale", "hc_attn_scale"},
    {"hc_ffn_fn", "hc_ffn_fn"},
    {"hc_ffn_base", "hc_ffn_base"},
    {"hc_ffn_scale", "hc_ffn_scale"},
    {"attn_norm", "attn_norm"},
    {"ffn_norm", "ffn_norm"},
    {"attn.wq_a", "attn_q_a"},
    {"attn.q_norm", "attn_q_a_norm"},
    {"attn.wq_b", "attn_q_b"},
    {"attn.wkv", "attn_kv"},
    {"attn.wkv", "attn_kv_latent"},
    {"attn.wkv", "attn_kv_a_mqa"},
    {"attn.kv_norm", "attn_kv_a_norm"},
    {"attn.attn_sink", "attn_sinks"},
    {"attn.wo_a", "attn_output_a"},
    {"attn.wo_b", "attn_output_b"},
    {"attn.compressor.wkv", "attn_compressor_kv"},
    {"attn.compressor.wkv", "attn_compress_kv"},
    {"attn.compressor.wgate", "attn_compressor_gate"},
    {"attn.compressor.wgate", "attn_compress_gate"},
    {"attn.compressor.ape", "attn_compressor_ape"},
    {"attn.compressor.ape", "attn_compress_ape"},
    {"attn.compressor.norm", "attn_compressor_norm"},
    {"attn.compressor.norm", "attn_compress_norm"},
    {"attn.indexer.compressor.wkv", "indexer_compressor_kv"},
    {"attn.indexer.compressor.wkv", "indexer.compress_kv"},
    {"attn.indexer.compressor.wgate", "indexer_compressor_gate"},
    {"attn.indexer.compressor.wgate", "indexer.compress_gate"},
    {"attn.indexer.compressor.ape", "indexer_compressor_ape"},
    {"attn.indexer.compressor.ape", "indexer.compress_ape"},
    {"attn.indexer.compressor.norm", "indexer_compressor_norm"},
    {"attn.indexer.compressor.norm", "indexer.compress_norm"},
    {"attn.indexer.wq_b", "indexer.attn_q_b"},
    {"attn.indexer.weights_proj", "indexer.proj"},
    {"ffn.gate", "ffn_gate_inp"},
    {"ffn.gate.bias", "exp_probs_b.bias"},
    {"ffn.gate.bias", "exp_probs_b"},
    {"ffn.gate.tid2eid", "ffn_gate_tid2eid"},
    {"ffn.shared_experts.w1", "ffn_gate_shexp"},
    {"ffn.shared_experts.w3", "ffn_up_shexp"},
    {"ffn.shared_experts.w2", "ffn_down_shexp"},
    {"w1", "ffn_gate_exps"},
    {"w3", "ffn_up_exps"},
    {"w2", "ffn_down_exps"},
};

// What only V4's draft layer has. ds4 keeps the published names.
constexpr Name kV4DraftNames[] = {
    {"enorm", "nextn.enorm"},
    {"enorm", "enorm"},
    {"hnorm", "nextn.hnorm"},
    {"hnorm", "hnorm"},
    {"e_proj", "nextn.eh_proj"},
    {"e_proj", "nextn.e_proj"},
    {"e_proj", "e_proj"},
    {"h_proj", "nextn.eh_proj"},
    {"h_proj", "nextn.h_proj"},
    {"h_proj", "h_proj"},
    {"norm", "nextn.shared_head_norm"},
    {"norm", "norm"},
    {"hc_head_fn", "nextn.hc_head_fn"},
    {"hc_head_fn", "hc_head_fn"},
    {"hc_head_base", "nextn.hc_head_base"},
    {"hc_head_base", "hc_head_base"},
    {"hc_head_scale", "nextn.hc_head_scale"},
    {"hc_head_scale", "hc_head_scale"},
};

// The last is the routers' bias for image tokens.
constexpr std::string_view kOtherV4Tensors[] = {"ffn_gate_up_exps", "nextn.embed_tokens",
                                                "nextn.shared_head_head", "exp_probs_b_vl.bias"};

// What V4.1 adds to V4's, apart from Engram, and parts of the names that it does without.
constexpr Name kV41IndexerNames[] = {{"attn.indexer.wk", "indexer.attn_k"},
                                     {"attn.indexer.k_norm", "indexer.k_norm"}};
constexpr std::string_view kNotInV41[] = {
    "output_hc_", "hc_head_", "_ape", "indexer_compress", "indexer.compress", "tid2eid", "nextn."};

std::vector<Name> v41_names(const Archive& archive) {
  const V41Layout& layout = v41_layout(archive);
  std::vector<Name> names = {{"engram.embed", layout.table},
                             {"engram.wkv", layout.projection},
                             {"engram.q_weight", layout.stream_norm},
                             {"engram.k_weight", layout.key_norm}};
  std::erase_if(names, [](const Name& name) { return name.second.empty(); });
  names.insert(names.end(), std::begin(kV41IndexerNames), std::end(kV41IndexerNames));
  return names;
}

// Takes "PREFIX7." off the front of a name.
std::optional<int> take_number(std::string& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  const int number = std::stoi(name.substr(prefix.size()));
  name.erase(0, name.find('.', prefix.size()) + 1);
  return number;
}

Address usual_address(std::string name, const Archive& archive) {
  const std::optional<int> layer = take_number(name, "model.layers.");
  const std::optional<int> expert = take_number(name, "mlp.experts.");
  const std::string block = layer ? "blk." + std::to_string(*layer) + "." : "";
  if (name == "mlp.gate.e_score_correction_bias") return {block + "exp_probs_b.bias"};
  const std::string fused = block + "ffn_gate_up_exps.weight";
  if (expert && name != "down_proj.weight" && archive.find(fused) != nullptr)
    return {fused, expert, 2, name == "up_proj.weight" ? 1 : 0};

  const size_t ending = name.rfind('.');
  const Name* known = std::ranges::find(kNames, name.substr(0, ending), &Name::first);
  if (known == std::end(kNames)) return {block + name};
  const std::string tensor = block + std::string(known->second) + name.substr(ending);
  // A draft layer may do without a final norm of its own.
  if (name == "shared_head.norm.weight" && archive.find(tensor) == nullptr)
    return {"output_norm.weight"};
  return {tensor, expert};
}

std::string without_weight(const std::string& name) {
  return name.ends_with(".weight") ? name.substr(0, name.rfind('.')) : name;
}

// Early converters gave no ending to the tensors that are published without one.
std::optional<std::string> spelling(std::span<const Name> names, const std::string& published,
                                    const std::string& block, const Archive& archive) {
  for (const auto& [ours, theirs] : names) {
    if (ours != published) continue;
    for (const char* ending : {".weight", ""}) {
      if (std::string name = concat(block, theirs, ending); archive.find(name) != nullptr)
        return name;
    }
  }
  return std::nullopt;
}

// llama.cpp's draft layer is the first block that has "nextn." tensors.
std::string draft_block(const Archive& archive) {
  for (int block = 0;; ++block) {
    std::string prefix = concat("blk.", block, '.');
    if (archive.has_under(prefix + "nextn.")) return prefix;
    if (!archive.has_under(prefix)) return kOwnDraftPrefix;
  }
}

Address v4_address(const std::string& published, const Archive& archive) {
  std::string name = without_weight(published);
  const bool is_draft = take_number(name, "mtp.").has_value();
  const std::optional<int> layer = take_number(name, "layers.");
  const std::optional<int> expert = take_number(name, "ffn.experts.");
  std::string block = is_draft ? draft_block(archive) : layer ? concat("blk.", *layer, '.') : "";
  const std::string fused = block + "ffn_gate_up_exps.weight";
  if (expert && name != "w2" && archive.find(fused) != nullptr)
    return {fused, expert, 2, name == "w3" ? 1 : 0};

  if (is_v41(archive)) {
    const std::vector<Name> own = v41_names(archive);
    if (const auto found = std::ranges::find(own, name, &Name::first); found != own.end())
      return {concat(block, found->second, ".weight")};
    if (name == "engram.embed") return {concat(kJoinedTables, ".weight")};
  }
  if (is_draft) {
    if (const auto own = spelling(kV4DraftNames, name, block, archive)) {
      const bool joined = without_weight(*own).ends_with(".eh_proj");
      return {.tensor = *own,
              .half = joined ? std::optional(name == "h_proj" ? 1 : 0) : std::nullopt};
    }
    // As in llama.cpp, it may share the way from the streams to the head with the model.
    if (name == "norm" || name.starts_with("hc_head")) block.clear();
  }
  if (const auto found = spelling(kV4Names, name, block, archive)) return {*found, expert};
  const Name* usual = std::ranges::find(kV4Names, name, &Name::first);
  const std::string_view missing = usual != std::end(kV4Names) ? usual->second : name;
  return {concat(block, missing, missing.ends_with(".bias") ? "" : ".weight")};
}

bool is_usual_name(const std::string& name) {
  return (name.ends_with(".weight") &&
          std::ranges::count(kNames, without_weight(name), &Name::second) > 0) ||
         std::ranges::count(kOtherTensors, name) > 0;
}

bool is_v4_name(const std::string& name) {
  const std::string stem = without_weight(
      name.starts_with(kOwnDraftPrefix) ? name.substr(std::strlen(kOwnDraftPrefix)) : name);
  return std::ranges::count(kV4Names, stem, &Name::second) > 0 ||
         std::ranges::count(kV4DraftNames, stem, &Name::second) > 0 ||
         std::ranges::count(kOtherV4Tensors, stem) > 0;
}

bool is_v41_name(const std::string& name, const Archive& archive) {
  const std::string stem = without_weight(name);
  if (stem == kJoinedTables) return v41_layout(archive).table.empty();
  if (std::ranges::count(v41_names(archive), stem, &Name::second) > 0) return true;
  const auto is_part = [&](std::string_view part) { return stem.find(part) != stem.npos; };
  return std::ranges::none_of(kNotInV41, is_part) &&
         (std::ranges::count(kV4Names, stem, &Name::second) > 0 ||
          std::ranges::count(kOtherV4Tensors, stem) > 0);
}

bool is_v4(const Archive& archive) {
  const auto found = archive.keys().find("general.architecture");
  return found != archive.keys().end() && *found == "deepseek4";
}

}  // namespace

Address address_of(const std::string& published, const Archive& archive) {
  return is_v4(archive) || is_v41(archive) ? v4_address(published, archive)
                                           : usual_address(published, archive);
}

bool layer_has(const Archive& archive, int layer, const char* published) {
  const Address address = address_of(concat("layers.", layer, '.', published), archive);
  return archive.find(address.tensor) != nullptr;
}

void refuse_unknown_tensors(const Archive& archive) {
  const auto is_known = [&](const std::string& name) {
    if (is_v41(archive)) return is_v41_name(name, archive);
    return is_v4(archive) ? is_v4_name(name) : is_usual_name(name);
  };
  for (const auto& [whole, info] : archive.tensors()) {
    if (!is_known(whole.substr(whole.starts_with("blk.") ? whole.find('.', 4) + 1 : 0)))
      fail(info.file->name(), " has the tensor ", quote(whole), ", which is not supported");
  }
}

}  // namespace abyssal::gguf
