#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "abyssal/options.h"
#include "abyssal/request.h"

namespace abyssal {

struct Architecture {
  std::string model_type;
  std::string attention;  ///< "mla", "gqa", or "csa" for DeepSeek V4's compressed attention.
  int layers = 0;
  int moe_layers = 0;
  int hidden_size = 0;
  int heads = 0;
  int routed_experts = 0;
  int experts_per_token = 0;
  int vocab_size = 0;
  int max_positions = 0;
  int64_t parameters = 0;         ///< Without the draft layer and Engram's tables.
  int64_t active_parameters = 0;  ///< Those that one token multiplies with, output head included.
};

/// In bytes. Cache pages take memory only once they are used, so `total` is the peak at full
/// context. With a GPU, all is about its memory but for the `host_` fields. With several ranks, all
/// is about rank 0, whose shard is the largest.
struct MemoryPlan {
  int64_t weights = 0;
  int64_t cache_per_token = 0;  ///< What a sequence keeps for good, so without sliding windows.
  int64_t cache = 0;            ///< At `ModelInfo::max_context`, with those.
  int64_t scratch = 0;          ///< Activations and kernel work space.
  int64_t total = 0;
  int64_t available = 0;  ///< What the machine, its container and `Options::memory` allowed.
  int64_t weights_read_per_token = 0;  ///< By one decode step of one sequence.
  int64_t host_weights = 0;            ///< The experts that a GPU leaves in RAM.
  int64_t host_available = 0;
  int64_t cache_windows = 0;  ///< The part of `cache` that is DeepSeek V4's sliding pages.
  int64_t disk_weights = 0;  ///< Routed experts that stay in their files. They aren't in `weights`.
  int64_t expert_cache = 0;  ///< The RAM for those. It is part of `total`, unless on a GPU.
  /// Engram's tables, if they stay in their files. If memory is plentiful they are in `weights`
  /// instead, or on a GPU in `host_weights`.
  int64_t disk_tables = 0;
  int64_t hot_experts = 0;  ///< A GPU's copies of experts that are in RAM. It is part of `total`.
};

/// What to expect of one sequence's decode, with experts on disk. All zeros without.
struct DiskForecast {
  double hit_rate = 0;  ///< Of a published routing trace, with this share of the experts in RAM.
  double bytes_per_second = 0;
  bool is_measured = false;  ///< On the model's own files. Without them, that rate is a guess.
  double tokens_per_second = 0;
};

/// A model together with its options, all resolved.
struct ModelInfo {
  Architecture architecture;
  std::string weights;  ///< The format that holds most of the weights; also "f16", "q4_k" and such.
  std::string cache;
  std::string kernels;  ///< The instruction set, or such as "cuda sm90".
  bool converted = false;
  int threads = 0;
  int prefill_chunk = 0;
  int max_context = 0;
  int max_sequences = 0;
  MemoryPlan memory;
  /// From the configs and, once a model is loaded, the `eos_token` of its tokenizer's files.
  std::vector<Token> stop_token_ids;
  Sampling default_sampling;
  int draft_tokens = 0;  ///< The most from the draft layer in one step. With 0, none is loaded.
  bool prefix_cache = false;
  std::string device;
  int cpu_expert_layers = 0;  ///< The first so many MoE layers leave their routed experts in RAM.
  int ranks = 1;
  /// "used", "none" if the config has none, or why it is left out: "off" with `draft_tokens` 0,
  /// "absent" if the files lack it in a form that runs, or "no_room" beside the whole context.
  /// DSpark counts as a draft layer.
  std::string draft_layer;
  bool fits = true;     ///< In the memory that is available. If not, loading would refuse it.
  int step_tokens = 0;  ///< Of prompts: `prefill_chunk`, or several times that with many threads,
                        ///< or with experts that are on disk or are streamed to a GPU.
  DiskForecast disk;
  int lookup_tokens = 0;  ///< The most drafts that a step may copy from a request's own text.
  bool streams_experts = false;  ///< Whether prompts may send experts from RAM to the GPU.
};

/// Totals for the routed experts on disk. An expert counts once in a step, however many rows chose
/// it.
struct ExpertReads {
  int64_t hits = 0;  ///< It was in RAM.
  int64_t misses = 0;
  int64_t guessed = 0;        ///< Misses whose read began before they were chosen.
  int64_t missed_bytes = 0;   ///< As those experts lie in RAM.
  int64_t bytes = 0;          ///< Read from the files, for wrong guesses too.
  double seconds_waited = 0;  ///< With nothing to compute.
};

/// Totals for the routed experts that a GPU leaves in RAM. A choice is one row's of one expert.
struct ExpertShares {
  int64_t hot_choices = 0;       ///< Run on the GPU, which had a copy.
  int64_t streamed_choices = 0;  ///< Run on the GPU, to which the expert was sent for that step.
  int64_t cpu_choices = 0;
  int64_t streamed_bytes = 0;
  int64_t swapped_bytes = 0;         ///< Of experts that have become hot.
  int64_t pinned_bytes = 0;          ///< Of those that the GPU can fetch by itself.
  double link_bytes_per_second = 0;  ///< As measured at load, unless `stream_rows` is set.
};

/// Totals for the prompt cache on disk. An entry is one file, with one page.
struct DiskCacheTotals {
  int64_t restored_tokens = 0;
  int64_t read_bytes = 0;
  double read_seconds = 0;  ///< Summed over restores, of which two may run at once.
  int64_t written_bytes = 0;
  int64_t damaged_entries = 0;  ///< They failed their check, and were removed.
  int64_t failed_writes = 0;    ///< The disk was full, faulty or too slow, or the bound too small.
};

/// The requests in an engine, and its cache in pages of 64 tokens.
struct Occupancy {
  int running = 0;
  int waiting = 0;  ///< Not those that are paused.
  int pages = 0;
  int used_pages = 0;       ///< Held by running requests.
  int cached_pages = 0;     ///< Free, but with a prefix that can be reused until they are needed.
  int64_t preemptions = 0;  ///< How often a request has given its pages up to an older one.
};

/// What loading would give, from the config alone: the shards need not exist, and the model need
/// not fit in memory. The path may also be a config under any file name that ends in ".json".
/// Of a GGUF file, the headers of all shards are read. If experts would stay on disk, and the files
/// are there, about 100 MB of them are read to time the disk.
ModelInfo describe(const ModelSource& model, const Options& options = {});
/// The same, if that many ranks were started on this machine.
ModelInfo describe_for_ranks(const ModelSource& model, const Options& options, int ranks,
                             bool times_disk = true);
/// If the model would not fit, throws what loading would: an error that names an option with which
/// it would. It reads what `describe` does.
void require_fit(const ModelSource& model, const Options& options = {});

std::vector<std::string> shape_names();
std::string version();

}  // namespace abyssal
