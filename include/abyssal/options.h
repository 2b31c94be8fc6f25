#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace abyssal {

/// A published model's dimensions filled with seeded random weights, for benchmarks.
struct Shape {
  std::string name;           ///< One of `shape_names()`, such as "deepseek-v2-lite".
  std::optional<int> layers;  ///< Unset: all of them. Two or more always include an MoE layer.
};

/// A checkpoint folder (or any file in it), a GGUF file, a converted folder, or a random model.
using ModelSource = std::variant<std::filesystem::path, Shape>;

/// Called on the caller's thread as long work advances. An exception from it stops the work.
using Progress = std::function<void(int64_t done, int64_t total)>;

class DevicePlugin;
class Ranks;

struct Options {
  std::string weights = "auto";  ///< auto (as published), f32, bf16, fp8, q8 or q4.
  std::string cache = "auto";    ///< The KV cache: auto, f32, bf16, fp8 or q8.
  std::string device = "cpu";    ///< cpu, cuda, or one of several GPUs such as cuda:1.
  /// scalar, avx2, avx-vnni, avx512, avx512-vnni, avx512-vbmi, amx, neon, dotprod or i8mm. Empty:
  /// ABYSSAL_ISA, or else the best of those that this CPU has. Used only when named: kleidiai, and
  /// avx512-bf16 and i8mm-bf16, which round the inputs of FP8 and BF16 weights.
  std::string isa;
  std::optional<int> threads;        ///< Unset: the physical cores that this process may use.
  std::optional<int> prefill_chunk;  ///< Prompt tokens that attend at once. Unset: 512.
  /// Tokens of KV cache, which running requests share. Unset: the model's limit, or what memory
  /// allows.
  std::optional<int> max_context;
  std::optional<int> max_sequences;  ///< Requests that run at once; more wait. Unset: 16.
  /// Speculative decoding: tokens that the model's drafter guesses in each step, from 0 to 3 for a
  /// draft (MTP) layer and to 5 for DSpark. No output depends on it. Unset: as many as prove
  /// fastest, from that drafter if there is one and memory for it, or copied from the request's own
  /// text.
  std::optional<int> draft_tokens = {};
  /// Let requests that start with the same tokens share cache, also after they end. A repeat gives
  /// the same bits while its prompt is still cached, but what others leave may change rounding.
  bool prefix_cache = false;
  /// Where a GPU's routed experts are: gpu, cpu (in RAM), or auto for the GPU if they all fit
  /// beside 32768 tokens of cache, or beside `max_context`. See also `hot_experts`.
  std::string experts = "auto";
  bool graphs = true;  ///< Let a GPU replay decode steps, which saves launching their kernels.
  /// Tensor parallelism: processes that each hold a shard of the model. See ranks.h. With device
  /// "cuda", those on one machine take its GPUs in turn.
  std::shared_ptr<Ranks> ranks = {};
  /// What each rank holds of the routed experts: a slice of the "width" of all, which loads the
  /// ranks evenly, or some of them whole, by "expert" (expert parallelism).
  std::string expert_split = "width";
  /// YaRN's beta_fast for a GGUF file, whatever that says. Only a Kimi file that gives neither the
  /// value nor its own version needs it: 1 for K2, and 32 from K2.5 on.
  std::optional<double> yarn_beta_fast = {};
  /// The most RAM that the process may use, in bytes. Unset: what is available. Routed experts that
  /// don't fit stay in their files and are read as needed, which changes no output.
  std::optional<int64_t> memory = {};
  /// A folder that keeps what the prefix cache does, past eviction and restarts. It turns
  /// `prefix_cache` on, and needs the CPU and one rank. Its files reveal the prompts.
  std::optional<std::filesystem::path> disk_cache = {};
  std::optional<int64_t> disk_cache_size = {};  ///< Its bound in bytes. Unset: 32 GiB.
  /// Gives Engram's class of every token of a folder's tokenizer. Only DeepSeek V4.1's safetensors
  /// need it: a GGUF file and a converted folder hold the classes. Python sets it.
  std::function<std::vector<int32_t>(const std::filesystem::path& folder)> token_classes = {};
  std::shared_ptr<DevicePlugin> plugin = {};  ///< Private: the Python package's PyTorch devices.
  /// The most bytes of a GPU for copies of the experts in RAM that are chosen most. With experts
  /// "auto", the rest of it holds whole layers' experts. Unset: all that is spare, or with "cpu"
  /// none.
  std::optional<int64_t> hot_experts = {};
  /// An expert in RAM that has so many of a prompt's rows is sent to the GPU for them. 0: none is.
  /// Unset: as rates measured at load suggest, so rounding may differ from one load to the next.
  std::optional<int> stream_rows = {};
};

}  // namespace abyssal
