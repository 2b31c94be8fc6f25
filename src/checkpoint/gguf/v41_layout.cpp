#include "checkpoint/gguf/v41_layout.h"

#include "checkpoint/json.h"
#include "core/error.h"

namespace abyssal::gguf {
namespace {

constexpr const char* kDs4Encoding = "deepseek41.engram.encoding";

// A key that gives each away, and whose it is.
constexpr std::pair<const char*, const char*> kUnreadLayouts[] = {
    {"deepseek41.engram.file", "ISTA-DASLab's layout, with Engram's tables in a second file"},
    {"deepseek41.engram.n_heads", "the layout of a fork of llama.cpp"},
    {"deepseek4.engram.layer_ids", "an early layout, with Engram's keys under V4's name"},
};

const V41Layout* find_layout(const Archive& archive) {
  // llama.cpp's, ds4's, and vcruz305's, which ik_llama.cpp reads too.
  static const V41Layout layouts[] = {
      {.mark = "deepseek41.ple.layers",
       .layers = "deepseek41.ple.layers",
       .longest = "deepseek41.ple.ngram_size",
       .heads = "deepseek41.ple.heads_per_ngram",
       .head_width = "deepseek41.embedding_length_per_layer_input",
       .multipliers = "deepseek41.ple.layer_multipliers",
       .primes = "deepseek41.ple.head_vocab_sizes",
       .offsets = "deepseek41.ple.head_offsets",
       .projection = "engram_kv",
       .stream_norm = "engram_gate"},
      {.mark = kDs4Encoding,
       .layers = "deepseek41.engram.layer_ids",
       .multipliers = "deepseek41.engram.multipliers",
       .primes = "deepseek41.engram.primes",
       .pad_class = "deepseek41.engram.pad_id",
       .table = "engram_embd",
       .projection = "engram_kv",
       .stream_norm = "engram_q_norm",
       .key_norm = "engram_k_norm"},
      {.mark = "deepseek41.engram.head_count",
       .layers = "deepseek41.engram.layer_ids",
       .longest = "deepseek41.engram.max_ngram_size",
       .heads = "deepseek41.engram.head_count",
       .head_width = "deepseek41.engram.key_length",
       .multipliers = "deepseek41.engram.multipliers",
       .primes = "deepseek41.engram.primes",
       .offsets = "deepseek41.engram.offsets",
       .pad_class = "deepseek41.engram.pad_id",
       .table = "engram_embd",
       .projection = "engram_wkv",
       .stream_norm = "engram_q",
       .key_norm = "engram_k"},
  };
  for (const V41Layout& layout : layouts) {
    if (archive.keys().contains(layout.mark)) return &layout;
  }
  // llama.cpp's converter leaves out the keys of a model without Engram.
  const bool lacks_engram = archive.keys().contains("deepseek41.attention.kv_source_layers") &&
                            !archive.keys().contains("deepseek41.engram.layer_ids");
  return lacks_engram ? &layouts[0] : nullptr;
}

[[noreturn]] void refuse_layout(const Archive& archive, const std::string& description) {
  fail(archive.name(), " is DeepSeek V4.1 in ", description,
       ", which is not supported: use a file from llama.cpp's converter or from ds4's");
}

}  // namespace

bool is_v41(const Archive& archive) {
  const auto found = archive.keys().find("general.architecture");
  return found != archive.keys().end() && *found == "deepseek41";
}

bool is_v41_of_ds4(const Archive& archive) {
  const V41Layout* layout = is_v41(archive) ? find_layout(archive) : nullptr;
  return layout != nullptr && layout->mark == kDs4Encoding;
}

void refuse_other_v41_layouts(const Archive& archive) {
  const Fields keys(archive.keys(), archive.name());
  if (is_v41_of_ds4(archive)) {
    const std::string encoding = keys.text(kDs4Encoding);
    if (encoding != "e4m3_e8m0_32_row264")
      refuse_layout(archive, "ds4's layout with tables encoded as " + quote(encoding));
  }
  // A file that was brought to a known layout may keep its old keys.
  if (is_v41(archive) && find_layout(archive) != nullptr) return;
  for (const auto& [key, description] : kUnreadLayouts) {
    if (keys.has(key)) refuse_layout(archive, concat(description, " (", quote(key), ')'));
  }
  if (is_v41(archive)) refuse_layout(archive, "an unknown layout");
}

const V41Layout& v41_layout(const Archive& archive) {
  const V41Layout* layout = find_layout(archive);
  require(layout != nullptr, "internal error: ", archive.name(), " has no layout of V4.1");
  return *layout;
}

}  // namespace abyssal::gguf
