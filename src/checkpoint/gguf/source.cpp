#include "checkpoint/gguf/source.h"

#include <algorithm>
#include <map>

#include "checkpoint/gguf/types.h"
#include "checkpoint/mismatch.h"
#include "checkpoint/stored_tensor.h"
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

// Takes "PREFIX7." off the front of a name.
std::optional<int> take_number(std::string& name, std::string_view prefix) {
  if (!name.starts_with(prefix)) return std::nullopt;
  const int number = std::stoi(name.substr(prefix.size()));
  name.erase(0, name.find('.', prefix.size()) + 1);
  return number;
}

// A tensor may stack several matrices: one for each expert, or a gate and an up for each.
struct Address {
  std::string tensor;
  std::optional<int> expert = {};
  int matrices_each = 1;
  int matrix = 0;
};

Address address_of(std::string name, const Archive& archive) {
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

class Reader final : public TensorReader {
 public:
  // A vector's rows are single numbers.
  Reader(const TensorInfo& info, const Type& type, std::string name, int64_t first_row, int columns)
      : TensorReader({type.format, 1, type.columns}),
        file_(*info.file),
        type_(type),
        name_(std::move(name)),
        columns_(columns),
        row_bytes_(type.row_bytes(columns)),
        offset_(info.offset),
        first_row_(first_row) {}

  void read(int first_row, int rows, float* codes, float* scales) const override {
    if (!has_blocks())
      return widen_codes(type_.format, read_bytes(first_row_ + first_row, rows).data(),
                         rows * columns_, codes);
    for (const CodedBlock& block : read_blocks(first_row, rows)) {
      const Levels levels = levels_of(type_.format, block);
      for (int c = 0; c < kBlockColumns; ++c) *codes++ = levels.value(c);
    }
    std::fill_n(scales, rows * columns_, 1.0F);
  }

  bool has_blocks() const override { return type_.decode != nullptr; }

  std::vector<CodedBlock> read_blocks(int first_row, int rows) const override {
    // Interleaved rows are read whole.
    const int together = type_.rows;
    const int64_t skipped = (first_row_ + first_row) % together;
    const std::vector<std::byte> bytes =
        read_bytes(first_row_ + first_row - skipped, round_up<int64_t>(skipped + rows, together));
    const int64_t row_blocks = columns_ / kBlockColumns;
    std::vector<CodedBlock> blocks(rows * row_blocks);
    for (int64_t r = 0; r < rows; ++r) {
      const int row = static_cast<int>((skipped + r) % together);
      decode_row(&bytes[(skipped + r - row) * row_bytes_], row,
                 std::span(blocks).subspan(r * row_blocks, row_blocks));
    }
    return blocks;
  }

 private:
  void decode_row(const std::byte* rows, int row, std::span<CodedBlock> out) const {
    const int64_t scale_bytes = type_.scale_bytes();
    const std::byte* in = rows + type_.rows * scale_bytes;
    for (size_t at = 0; at < out.size(); at += type_.columns / kBlockColumns) {
      type_.decode({in, row}, &out[at]);
      in += int64_t{type_.rows} * type_.bytes;
      require_finite(out[at]);
    }
    if (scale_bytes == 0) return;
    std::memcpy(&out[0].scale, rows + row * scale_bytes, scale_bytes);
    require_finite(out[0]);
    for (CodedBlock& block : out) block.scale = out[0].scale;
  }

  void require_finite(const CodedBlock& block) const {
    if (!is_finite(type_.format, block))
      fail("tensor ", quote(name_), " in ", file_.name(), " holds NaN or infinity");
  }

  std::vector<std::byte> read_bytes(int64_t first_row, int64_t rows) const {
    std::vector<std::byte> bytes(rows * row_bytes_);
    file_.read(offset_ + first_row * row_bytes_, bytes);
    return bytes;
  }

  const File& file_;
  const Type& type_;
  std::string name_;
  int64_t columns_;
  int64_t row_bytes_;
  int64_t offset_;
  int64_t first_row_;
};

// All of them at once, so that nobody finds them out one download at a time.
[[noreturn]] void refuse_types(const Archive& archive) {
  constexpr size_t kMostNamed = 128;  // More than there are.
  std::map<uint32_t, std::string> examples;
  for (const auto& [name, info] : archive.tensors()) {
    if (find_type(info.type) == nullptr && examples.size() < kMostNamed)
      examples.emplace(info.type, name);
  }
  std::string list;
  for (const auto& [type, name] : examples)
    list += concat(list.empty() ? "" : ", ", type_name(type), " (as in ", quote(name), ')');
  throw TensorMismatch(archive.name(), " has tensors of ", examples.size() > 1 ? "types" : "a type",
                       " that abyssal doesn't run: ", list);
}

}  // namespace

void Source::refuse_unknown_tensors() const {
  for (const auto& [whole, info] : archive_.tensors()) {
    const std::string name = whole.substr(whole.starts_with("blk.") ? whole.find('.', 4) + 1 : 0);
    const bool is_weight =
        name.ends_with(".weight") &&
        std::ranges::count(kNames, name.substr(0, name.rfind('.')), &Name::second) > 0;
    if (!is_weight && std::ranges::count(kOtherTensors, name) == 0)
      fail(info.file->name(), " has the tensor ", quote(whole), ", which is not supported");
  }
}

std::unique_ptr<TensorReader> Source::open(const Part& part, Role role) {
  const auto [name, expert, matrices_each, matrix] = address_of(part.tensor, archive_);
  const TensorInfo* info = archive_.find(name);
  if (info == nullptr) throw TensorMismatch(archive_.name(), " has no tensor ", quote(name));
  const auto reject = [&, &name = name](const auto&... complaint) {
    fail("tensor ", quote(name), " in ", info->file->name(), ' ', complaint...);
  };
  const Type* type = find_type(info->type);
  if (type == nullptr) refuse_types(archive_);

  const bool is_vector = part.columns == 0;
  if (is_vector && type->decode != nullptr) reject("must hold floats, not ", type->name);
  const auto [columns, rows, matrices, stacks] = info->extents;
  const int64_t wanted_columns = is_vector ? part.rows : part.columns;
  const int64_t wanted_rows = is_vector ? 1 : int64_t{part.rows} * matrices_each;
  // MLA's up-projections are stacked by head.
  const int64_t found_rows = role == Role::kPerHead ? rows * matrices : rows;
  const bool stacked = expert ? *expert < matrices : matrices == 1 || role == Role::kPerHead;
  if (columns != wanted_columns || found_rows != wanted_rows || !stacked || stacks != 1) {
    throw TensorMismatch("tensor ", quote(name), " in ", info->file->name(), " has the shape ",
                         matrices * stacks, " x ", rows, " x ", columns,
                         ", but the file's keys imply ", wanted_rows, " x ", wanted_columns,
                         expert ? concat(" for expert ", *expert) : "");
  }
  const int64_t first_row = (int64_t{expert.value_or(0)} * matrices_each + matrix) * part.rows;
  return std::make_unique<Reader>(*info, *type, name, first_row, std::max(part.columns, 1));
}

std::string Source::fingerprint() const {
  std::string text;
  for (const File& file : archive_.files()) {
    std::error_code ignored;
    text += concat(file.size(), ' ',
                   last_write_time(file.path(), ignored).time_since_epoch().count(), '\n');
  }
  return text;
}

}  // namespace abyssal::gguf
