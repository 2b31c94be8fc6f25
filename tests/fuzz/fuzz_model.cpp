// The input is one byte that picks a config and a file name, and then that safetensors file. One
// that is accepted must run.
#include <fstream>
#include <sstream>

#include "abyssal/abyssal.h"
#include "fuzz.h"
#include "model/config.h"
#include "model/weight_table.h"
#include "weights/checksums.h"
#include "weights/converted.h"

namespace abyssal::fuzz {
namespace {

namespace fs = std::filesystem;

// With the names, types and shapes that the config calls for.
std::string published_file(const ModelConfig& config) {
  const StorageConfig& storage = config.storage;
  std::map<std::string, TensorEntry> tensors;
  int64_t end = 0;
  const auto add = [&](const std::string& name, const char* dtype,
                       const std::vector<int64_t>& shape) {
    const int64_t bytes = element_bytes(dtype) * shape[0] * (shape.size() > 1 ? shape[1] : 1);
    if (tensors.try_emplace(storage.tensor_prefix + name, TensorEntry{dtype, shape, end, bytes})
            .second)
      end += bytes;
  };
  for (const WeightSpec& spec : weight_table(config)) {
    for (const auto& [name, rows, columns, cut, index_bound] : spec.parts) {
      const std::string sibling = name.substr(0, name.rfind('.')) + ".scale";
      if (columns == 0) {
        add(name, "F32", {rows});
      } else if (index_bound > 0) {
        add(name, "I64", {rows, columns});
      } else if (spec.keeps_fp4) {
        add(name, "I8", {rows, columns / 2});
        add(sibling, "F8_E8M0", {rows, columns / 32});
      } else if (storage.fp8_block_rows > 0 && spec.role != Role::kVector) {
        add(name, "F8_E4M3", {rows, columns});
        add(storage.fp4_experts ? sibling : name + "_scale_inv",
            storage.fp4_experts ? "F8_E8M0" : "F32",
            {ceil_div(rows, storage.fp8_block_rows), ceil_div(columns, storage.fp8_block_columns)});
      } else if (storage.int4_group > 0 && spec.role == Role::kRoutedExpert) {
        add(name + "_packed", "I32", {rows, ceil_div(columns, 8)});
        add(name + "_scale", "BF16", {rows, ceil_div(columns, storage.int4_group)});
      } else {
        add(name, storage.floats == WeightFormat::kF16 ? "F16" : "BF16", {rows, columns});
      }
    }
  }
  std::string data(end, '\x38');  // A small number in every type, but too large for an index.
  for (const auto& [name, entry] : tensors) {
    if (entry.dtype == "I64") data.replace(entry.offset, entry.bytes, entry.bytes, '\0');
  }
  return safetensors_header(tensors, {}) + data;
}

// Choices 2i and 2i + 1 are config i, as published and as converted.
fs::path write_model(uint8_t choice, std::string_view file) {
  const std::vector<std::string> configs = tiny_configs();
  choice %= 2 * configs.size();
  fs::path folder = scratch_folder() / std::to_string(choice);
  fs::create_directories(folder);
  std::ofstream(folder / "config.json") << configs[choice / 2];
  std::ofstream(folder / (choice % 2 == 0 ? "model.safetensors" : kConvertedFile), std::ios::binary)
      << file;
  return folder;
}

void try_model(const fs::path& folder) {
  Options options;
  options.threads = 1;
  Engine(folder, options).logits(std::vector<Token>{0, 4});
  ++accepted();
}

}  // namespace

std::vector<std::string> seeds() {
  std::vector<std::string> inputs;
  for (const std::string& config : tiny_configs()) {
    const auto choice = static_cast<char>(inputs.size() / 3 * 2);
    const std::string published = published_file(parse_config(config, "seed"));
    const fs::path out = scratch_folder() / ("converted-" + std::to_string(choice));
    convert(write_model(choice, published), out, {});
    std::ostringstream converted;
    converted << static_cast<char>(choice + 1)
              << std::ifstream(out / kConvertedFile, std::ios::binary).rdbuf();
    // Without checksums, a mutated file gets as far as running.
    std::string unchecked = converted.str();
    constexpr std::string_view kVersion = R"("format_version":")";
    unchecked[unchecked.find(kVersion) + kVersion.size()] = '1';
    unchecked[unchecked.find(kChecksumsTensor)] = '_';
    inputs.insert(inputs.end(), {choice + published, converted.str(), unchecked});
  }
  return inputs;
}

}  // namespace abyssal::fuzz

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  try {
    abyssal::fuzz::try_model(
        abyssal::fuzz::write_model(data[0], {reinterpret_cast<const char*>(data + 1), size - 1}));
  } catch (const abyssal::Error&) {  // A refusal is a right answer.
  }
  return 0;
}
