// The user's Options, checked and parsed once. All that loads or runs a model reads these.
#pragma once

#include <initializer_list>
#include <optional>
#include <string>

#include "abyssal/ranks.h"
#include "formats/traits.h"
#include "model/config.h"

namespace abyssal {

constexpr int kMaxDrafts = 7;  // In a step, from any drafter: DSpark's block is no longer.
constexpr int kMaxMtpDrafts = 3;
constexpr int kMaxLookups = 7;

// The ranks of a job must have the same value, or may each have their own.
enum class Across : uint8_t { kSame, kOwn };

// The options that are plain values, for the Python bindings and for the ranks' agreement.
template <typename Visit>
void for_each_option(const Visit& visit) {
  using enum Across;
  visit("weights", &Options::weights, kOwn);  // What they amount to is compared.
  visit("device", &Options::device, kOwn);    // And so are the kernels.
  visit("isa", &Options::isa, kOwn);
  visit("threads", &Options::threads, kOwn);
  visit("memory", &Options::memory, kOwn);
  visit("experts", &Options::experts, kOwn);
  visit("hot_experts", &Options::hot_experts, kOwn);
  visit("stream_rows", &Options::stream_rows, kOwn);
  visit("yarn_beta_fast", &Options::yarn_beta_fast, kOwn);  // It enters the config.
  visit("disk_cache", &Options::disk_cache, kOwn);
  visit("disk_cache_size", &Options::disk_cache_size, kOwn);
  visit("cache", &Options::cache, kSame);
  visit("prefill_chunk", &Options::prefill_chunk, kSame);
  visit("max_context", &Options::max_context, kSame);
  visit("max_sequences", &Options::max_sequences, kSame);
  visit("draft_tokens", &Options::draft_tokens, kSame);
  visit("prefix_cache", &Options::prefix_cache, kSame);
  visit("graphs", &Options::graphs, kSame);
  visit("expert_split", &Options::expert_split, kSame);
}

// Where a value is optional, unset leaves it to the load plan.
class Settings {
 public:
  enum class Experts : uint8_t { kAuto, kCpu, kGpu };

  // Both throw an error that names the option.
  explicit Settings(const Options& options = {});
  Settings(Options options, const Seat& seat) : given(std::move(options)), seat(seat) {
    given.prefix_cache |= given.disk_cache.has_value();
  }

  bool is_on_cpu() const { return given.device == "cpu" && !given.plugin; }

  std::optional<int64_t> memory_left() const;  // Of `memory`, beside the process as it is now.

  Options given;  // For messages, and for the switches, which need no parsing.
  Seat seat;
  std::span<const Family> families = published_families();

  int64_t disk_cache_size = parse_disk_cache();
  std::optional<int> gpu = parse_gpu();  // Its number. Unset: the CPU, or `given.plugin`.
  std::string isa = forced_isa();        // Empty: the best.
  int threads = parse_threads();
  std::optional<WeightFormat> weights = parse_weights();
  std::optional<CacheFormat> cache = parse_cache();
  Experts experts = Experts(choice("experts", given.experts, {"auto", "cpu", "gpu"}));
  std::optional<int64_t> hot_experts = parse_hot_experts();
  std::optional<int> stream_rows = bounded("stream_rows", given.stream_rows, 0, kMaxContext);
  Shard shard{seat.rank, seat.ranks,
              choice("expert_split", given.expert_split, {"width", "expert"}) == 1};
  int prefill_chunk = bounded("prefill_chunk", given.prefill_chunk, 1, kMaxContext).value_or(512);
  int max_sequences = bounded("max_sequences", given.max_sequences, 1, 4096).value_or(16);
  std::optional<int> max_context = bounded("max_context", given.max_context, 1, kMaxContext);
  std::optional<int> draft_tokens = parse_drafts();
  std::optional<double> yarn_beta_fast = parse_beta_fast();
  std::optional<int64_t> memory = parse_memory();
  // For tests, whose models are smaller than any process: experts stay on disk, with this much RAM.
  std::optional<int64_t> expert_cache;

 private:
  static std::optional<int> bounded(const char* name, std::optional<int> value, int least,
                                    int most);
  // The value's index.
  static int choice(const char* name, const std::string& value,
                    std::initializer_list<const char*> allowed);

  std::optional<int> parse_gpu() const;
  std::string forced_isa() const;
  int parse_threads() const;
  std::optional<WeightFormat> parse_weights() const;
  std::optional<CacheFormat> parse_cache() const;
  std::optional<int> parse_drafts() const;
  std::optional<double> parse_beta_fast() const;
  std::optional<int64_t> parse_memory() const;
  std::optional<int64_t> parse_hot_experts() const;
  int64_t parse_disk_cache() const;
};

}  // namespace abyssal
