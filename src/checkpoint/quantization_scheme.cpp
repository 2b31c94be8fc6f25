#include "checkpoint/quantization_scheme.h"

#include <algorithm>
#include <tuple>

#include "checkpoint/small_file.h"
#include "core/error.h"

namespace abyssal {
namespace {

constexpr int kMaxBlock = 1 << 20;
constexpr const char* kRemedy = "use the original model or a GGUF file of it";

auto scheme_of(StorageConfig& storage) {
  return std::tie(storage.fp8_block_rows, storage.fp8_block_columns, storage.fp8_scale_ending,
                  storage.int4_group);
}

// A setting that we don't know may change what the weights mean, unless it is off or empty.
void refuse_other_keys(const Fields& fields, std::initializer_list<std::string_view> known) {
  for (const auto& [key, value] : fields.json().items()) {
    if (!value.empty() && value != false && std::ranges::count(known, key) == 0)
      fields.reject(key, "that setting is not supported");
  }
}

void read_fp8_block(const Fields& fields, const std::string& key, StorageConfig& scheme) {
  const std::vector<int64_t> block = fields.integers(key, 1, kMaxBlock);
  if (block.size() != 2) fields.reject(key, "must be [rows, columns]");
  scheme.fp8_block_rows = static_cast<int>(block[0]);
  scheme.fp8_block_columns = static_cast<int>(block[1]);
}

// Both readers pass over the lists of modules, since each tensor's own type tells as much, and over
// the rounding of activations and of the cache, which our own options decide.
StorageConfig read_fp8_method(const Fields& fields) {
  if (!fields.has("weight_block_size")) {
    fields.reject("weight_block_size",
                  concat("FP8 with one scale for a whole tensor is not supported: ", kRemedy));
  }
  refuse_other_keys(fields, {"quant_method", "fmt", "weight_block_size", "scale_fmt",
                             "activation_scheme", "kv_cache_scheme", "modules_to_convert",
                             "modules_to_not_convert", "ignored_layers", "ignore", "expert_dtype"});
  fields.choice("fmt", {"e4m3"}, 0);
  fields.choice("expert_dtype", {"fp4", "fp8"}, 0);
  fields.choice("scale_fmt", {"float", "ue8m0"}, 0);  // The second holds only powers of two.
  StorageConfig scheme;
  read_fp8_block(fields, "weight_block_size", scheme);
  return scheme;
}

StorageConfig read_compressed_tensors(const Fields& fields) {
  const std::vector<std::string_view> formats = {"pack-quantized", "float-quantized"};
  const int format = fields.choice("format", formats);
  refuse_other_keys(
      fields, {"quant_method", "format", "config_groups", "sparsity_config", "ignore",
               "kv_cache_scheme", "quantization_status", "global_compression_ratio", "version"});
  if (fields.has("sparsity_config"))
    fields.object("sparsity_config").choice("format", {"dense"}, 0);
  const Fields groups = fields.object("config_groups");
  if (groups.json().size() != 1) fields.reject("config_groups", "must have one group");
  const Fields group = groups.object(groups.json().begin().key());
  refuse_other_keys(group,
                    {"weights", "format", "targets", "input_activations", "output_activations"});
  group.choice("format", {formats[format]}, 0);

  const Fields weights = group.object("weights");
  refuse_other_keys(weights,
                    {"type", "num_bits", "strategy", "group_size", "block_structure", "symmetric",
                     "actorder", "observer", "observer_kwargs", "scale_dtype", "zp_dtype"});
  const bool is_fp8 = format == 1;
  weights.choice("type", {is_fp8 ? "float" : "int"});
  weights.integer("num_bits", is_fp8 ? 8 : 4, is_fp8 ? 8 : 4);
  weights.choice("strategy", {is_fp8 ? "block" : "group"});
  weights.choice("actorder", {"weight", "static"}, 0);  // The others permute the columns.
  if (!weights.flag("symmetric", true)) weights.reject("symmetric", "must be true");

  StorageConfig scheme;
  if (is_fp8) {
    read_fp8_block(weights, "block_structure", scheme);
    scheme.fp8_scale_ending = "_scale";
    return scheme;
  }
  scheme.int4_group = weights.integer("group_size", kBlockColumns, kMaxBlock);
  if (scheme.int4_group % kBlockColumns != 0)
    weights.reject("group_size", "must be a multiple of 32");
  return scheme;
}

}  // namespace

void read_quantization(const Fields& config, StorageConfig& storage) {
  storage.fp4_experts |= config.text("expert_dtype", "") == "fp4";
  // The second is compressed-tensors' earlier name, and the third is MLX's.
  for (const char* key : {"quantization_config", "compression_config", "quantization"}) {
    if (!config.has(key) || config.json()[key].empty()) continue;
    const Fields fields = config.object(key);
    if (!fields.has("quant_method") && fields.has("bits"))
      config.reject(key, concat("MLX's quantised weights are not supported: ", kRemedy));
    // NVIDIA's V4 keeps DeepSeek's quant_method, and names NVFP4 only for its experts.
    for (const char* algorithm : {"moe_quant_algo", "quant_algo"}) {
      if (fields.has(algorithm))
        fields.reject(algorithm, concat("ModelOpt's weights are not supported: ", kRemedy));
    }
    StorageConfig given = fields.choice("quant_method", {"fp8", "compressed-tensors"}) == 0
                              ? read_fp8_method(fields)
                              : read_compressed_tensors(fields);
    storage.fp4_experts |= fields.text("expert_dtype", "") == "fp4";
    const bool is_second = storage.fp8_block_rows > 0 || storage.int4_group > 0;
    if (is_second && scheme_of(storage) != scheme_of(given))
      config.reject(key, "the config also gives another quantisation");
    scheme_of(storage) = scheme_of(given);
  }
}

void refuse_marked_tensors(std::string_view names, const std::string& origin) {
  for (const auto& [ending, scheme] : {std::pair{"weight_scale_2", "NVFP4"},
                                       {"weight_global_scale", "NVFP4"},
                                       {"pre_quant_scale", "ModelOpt's AWQ"},
                                       {"qweight", "AWQ or GPTQ"},
                                       {"scales", "MLX's format"}}) {
    require(names.find(concat('.', ending, '"')) == names.npos, origin, " has tensors named ",
            quote(ending), ", so its weights are in ", scheme,
            ", which is not supported: ", kRemedy);
  }
}

void refuse_marked_folder(const std::filesystem::path& folder) {
  const std::filesystem::path marker = folder / "hf_quant_config.json";
  require(!is_present(marker), quote(marker.string()),
          " marks a ModelOpt checkpoint, such as NVFP4, which is not supported: ", kRemedy);
  // Searched and not parsed: it has 100,000 names, and a faulty one is for the loader to report.
  if (const auto path = folder / "model.safetensors.index.json"; is_present(path)) {
    const File index(path);
    refuse_marked_tensors(index.read_text(0, std::min(index.size(), kMaxSmallFileBytes)),
                          index.name());
  }
}

}  // namespace abyssal
