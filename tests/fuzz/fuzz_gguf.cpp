// The input is a GGUF file. One that is accepted must run, and give up its vocabulary.
#include <fstream>

#include "abyssal/abyssal.h"
#include "checkpoint/gguf/side_files.h"
#include "checkpoint/gguf/types.h"
#include "fuzz.h"

namespace abyssal::fuzz {
namespace {

class Writer {
 public:
  explicit Writer(const std::string& architecture) : prefix_(architecture + ".") {
    text("general.architecture", architecture);
  }

  void integers(const std::map<std::string, uint32_t>& values) {
    for (const auto& [name, value] : values) key(prefix_ + name, 4, bytes(value));
  }
  void number(const std::string& name, float value) { key(prefix_ + name, 6, bytes(value)); }
  void text(const std::string& name, const std::string& value) { key(name, 8, counted(value)); }

  void texts(const std::string& name, const std::vector<std::string>& values) {
    std::string array = bytes(uint32_t{8}) + bytes(uint64_t{values.size()});
    for (const std::string& value : values) array += counted(value);
    key(name, 9, array);
  }

  void integer_list(const std::string& name, const std::vector<uint64_t>& values) {
    std::string array = bytes(uint32_t{10}) + bytes(uint64_t{values.size()});
    for (const uint64_t value : values) array += bytes(value);
    key(prefix_ + name, 9, array);
  }

  void tensor(const std::string& name, uint32_t type, const std::vector<int64_t>& extents) {
    ++tensor_count_;
    infos_ += counted(name + ".weight") + bytes(static_cast<uint32_t>(extents.size()));
    int64_t elements = 1;
    for (const int64_t extent : extents) {
      infos_ += bytes(extent);
      elements *= extent;
    }
    // Their data overlaps, so that most of the file is its header.
    infos_ += bytes(type) + bytes(type == gguf::kInt32 ? 0 : kZeroBytes);
    const gguf::Type& known = *gguf::find_type(type);
    data_bytes_ = std::max(data_bytes_, elements / extents[0] * known.row_bytes(extents[0]));
  }

  std::string file() const {
    std::string all =
        "GGUF" + bytes(uint32_t{3}) + bytes(tensor_count_) + bytes(key_count_) + keys_ + infos_;
    all.resize(round_up(all.size(), 32) + kZeroBytes);
    all.resize(all.size() + data_bytes_, '\x18');  // Small in every type.
    return all;
  }

 private:
  static constexpr uint64_t kZeroBytes = 32;  // The data starts with these, for tables of indices.

  template <typename T>
  static std::string bytes(T value) {
    return {reinterpret_cast<const char*>(&value), sizeof value};
  }
  static std::string counted(const std::string& text) {
    return bytes(uint64_t{text.size()}) + text;
  }

  void key(const std::string& name, uint32_t type, const std::string& value) {
    ++key_count_;
    keys_ += counted(name) + bytes(type) + value;
  }

  std::string prefix_;
  std::string keys_;
  std::string infos_;
  uint64_t key_count_ = 0;
  uint64_t tensor_count_ = 0;
  int64_t data_bytes_ = 0;
};

enum : uint16_t {
  kF32,
  kF16,
  kQ4,
  kQ41,
  kQ5 = 6,
  kQ8 = 8,
  kQ2K = 10,
  kQ4K = 12,
  kQ6K = 14,
  kIq2Xs = 17,
  kMxfp4 = 39,
  kIq4KsR4 = 344
};

Writer common(const std::string& architecture, const std::string& vocabulary) {
  Writer writer(architecture);
  writer.integers({{"block_count", 1},
                   {"embedding_length", 256},
                   {"feed_forward_length", 2},
                   {"attention.head_count", 2},
                   {"context_length", 64},
                   {"rope.dimension_count", 4}});
  writer.number("attention.layer_norm_rms_epsilon", 1e-6F);
  writer.text("tokenizer.ggml.model", vocabulary);
  writer.text("tokenizer.ggml.pre", "deepseek-v3");
  writer.texts("tokenizer.ggml.tokens", {"a", "b", "ab", "<|im_end|>", "c"});
  writer.texts("tokenizer.ggml.merges", {"a b"});
  writer.tensor("token_embd", kQ6K, {256, 5});
  for (const char* name : {"output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"})
    writer.tensor(name, kF32, {256});
  return writer;
}

std::string dense_file() {
  Writer writer = common("llama", "llama");
  writer.integers({{"attention.head_count_kv", 1}, {"attention.key_length", 4}});
  writer.tensor("blk.0.attn_q", kIq4KsR4, {256, 8});
  writer.tensor("blk.0.attn_k", kQ41, {256, 4});
  writer.tensor("blk.0.attn_v", kQ2K, {256, 4});
  writer.tensor("blk.0.attn_output", kF16, {8, 256});
  writer.tensor("blk.0.ffn_gate", kIq2Xs, {256, 2});
  writer.tensor("blk.0.ffn_up", kMxfp4, {256, 2});
  writer.tensor("blk.0.ffn_down", kF16, {2, 256});
  return writer.file();
}

std::string latent_file() {
  Writer writer = common("deepseek2", "gpt2");
  writer.integers({{"attention.kv_lora_rank", 2},
                   {"attention.key_length_mla", 36},
                   {"attention.value_length_mla", 1},
                   {"expert_count", 2},
                   {"expert_used_count", 1},
                   {"expert_feed_forward_length", 1},
                   {"expert_shared_count", 0}});
  writer.text("deepseek2.rope.scaling.type", "yarn");
  writer.number("rope.scaling.factor", 40);
  writer.tensor("blk.0.attn_q", kQ4, {256, 72});
  writer.tensor("blk.0.attn_kv_a_mqa", kQ8, {256, 6});
  writer.tensor("blk.0.attn_kv_a_norm", kF32, {2});
  writer.tensor("blk.0.attn_k_b", kQ5, {32, 2, 2});
  writer.tensor("blk.0.attn_v_b", kF16, {2, 1, 2});
  writer.tensor("blk.0.attn_output", kF16, {2, 256});
  writer.tensor("blk.0.ffn_gate_inp", kF32, {256, 2});
  writer.tensor("blk.0.ffn_gate_up_exps", kQ4K, {256, 2, 2});
  writer.tensor("blk.0.ffn_down_exps", kF16, {1, 256, 2});
  return writer.file();
}

// What V4 and V4.1 share, in one layer that selects among entries.
Writer with_streams(const std::string& architecture) {
  Writer writer = common(architecture, "gpt2");
  writer.integers({{"attention.key_length", 4},
                   {"attention.q_lora_rank", 2},
                   {"attention.output_group_count", 2},
                   {"attention.output_lora_rank", 1},
                   {"attention.sliding_window", 3},
                   {"attention.compress_rope_freq_base", 160000},
                   {"attention.indexer.head_count", 1},
                   {"attention.indexer.key_length", 4},
                   {"attention.indexer.top_k", 1},
                   {"expert_count", 2},
                   {"expert_used_count", 1},
                   {"expert_shared_count", 0},
                   {"expert_feed_forward_length", 1},
                   {"expert_weights_scale", 1},
                   {"hyper_connection.count", 2},
                   {"hyper_connection.sinkhorn_iterations", 2}});
  writer.number("hyper_connection.epsilon", 1e-6F);
  writer.integer_list("swiglu_clamp_exp", {10});
  for (const std::string mix : {"blk.0.hc_attn", "blk.0.hc_ffn"}) {
    writer.tensor(mix + "_fn", kQ2K, {512, 8});
    writer.tensor(mix + "_base", kF32, {8});
    writer.tensor(mix + "_scale", kF32, {3});
  }
  writer.tensor("blk.0.attn_q_a", kQ8, {256, 2});
  writer.tensor("blk.0.attn_q_a_norm", kF32, {2});
  writer.tensor("blk.0.attn_q_b", kF16, {2, 8});
  writer.tensor("blk.0.attn_kv", kQ4K, {256, 4});
  writer.tensor("blk.0.attn_kv_a_norm", kF32, {4});
  writer.tensor("blk.0.attn_sinks", kF32, {2});
  writer.tensor("blk.0.attn_output_a", kF16, {4, 1, 2});
  writer.tensor("blk.0.attn_output_b", kF16, {2, 256});
  writer.tensor("blk.0.indexer.attn_q_b", kF16, {2, 4});
  writer.tensor("blk.0.indexer.proj", kF16, {256, 1});
  writer.tensor("blk.0.ffn_gate_inp", kF16, {256, 2});
  writer.tensor("blk.0.ffn_gate_up_exps", kMxfp4, {256, 2, 2});
  writer.tensor("blk.0.ffn_down_exps", kF16, {1, 256, 2});
  return writer;
}

// At 4:1, and routed by token.
std::string v4_file() {
  Writer writer = with_streams("deepseek4");
  writer.integers({{"hash_layer_count", 1}});
  writer.integer_list("attention.compress_ratios", {4, 0});
  writer.tensor("output_hc_fn", kQ2K, {512, 2});
  writer.tensor("output_hc_base", kF32, {2});
  writer.tensor("output_hc_scale", kF32, {1});
  for (const std::string compressor : {"blk.0.attn_compressor", "blk.0.indexer_compressor"}) {
    writer.tensor(compressor + "_kv", kQ4, {256, 8});
    writer.tensor(compressor + "_gate", kQ4, {256, 8});
    writer.tensor(compressor + "_ape", kF16, {8, 4});
    writer.tensor(compressor + "_norm", kF32, {4});
  }
  writer.tensor("blk.0.ffn_gate_tid2eid", gguf::kInt32, {1, 5});
  return writer.file();
}

// At 2:1, with Engram, in llama.cpp's layout.
std::string v41_file() {
  Writer writer = with_streams("deepseek41");
  writer.integers({{"attention.indexer.candidate_source_layer", 0},
                   {"attention.indexer.candidate_top_k_blocks", 1},
                   {"attention.indexer.candidate_block_size", 2},
                   {"ple.ngram_size", 2},
                   {"ple.heads_per_ngram", 2},
                   {"embedding_length_per_layer_input", 32},
                   {"engram.pad_token_id", 2}});
  writer.integer_list("attention.compress_ratios", {2});
  writer.integer_list("attention.kv_source_layers", {0});
  writer.integer_list("ple.layers", {0});
  writer.integer_list("ple.layer_multipliers", {1468733653847134283, 622085807911156451});
  writer.integer_list("ple.head_vocab_sizes", {3, 5});
  writer.integer_list("ple.head_offsets", {0, 3});
  writer.integer_list("engram.token_map", {0, 1, 2, 3, 1});
  writer.tensor("per_layer_token_embd", kQ8, {32, 8});
  writer.tensor("blk.0.engram_kv", kQ4, {64, 768});
  writer.tensor("blk.0.engram_gate", kF32, {256, 2});
  writer.tensor("blk.0.attn_compressor_kv", kQ4, {256, 4});
  writer.tensor("blk.0.attn_compressor_gate", kQ4, {256, 4});
  writer.tensor("blk.0.attn_compressor_norm", kF32, {4});
  writer.tensor("blk.0.indexer.attn_k", kF16, {4, 4});
  writer.tensor("blk.0.indexer.k_norm", kF32, {4});
  writer.tensor("blk.0.exp_probs_b", kF32, {2});
  return writer.file();
}

void try_file(std::string_view contents) {
  const std::filesystem::path path = scratch_folder() / "model.gguf";
  std::ofstream(path, std::ios::binary) << contents;
  gguf::tokenizer_files(gguf::Archive(path));
  Options options;
  options.threads = 1;
  options.max_context = 64;
  // Enough tokens for V4 to choose between two entries.
  Engine(path, options).logits(std::vector<Token>{0, 4, 1, 2, 3, 0, 4, 1, 2});
  ++accepted();
}

}  // namespace

std::vector<std::string> seeds() { return {dense_file(), latent_file(), v4_file(), v41_file()}; }

}  // namespace abyssal::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    abyssal::fuzz::try_file({reinterpret_cast<const char*>(data), size});
  } catch (const abyssal::Error&) {  // A refusal is a right answer.
  }
  return 0;
}
