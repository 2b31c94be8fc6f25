#include "load/settings.h"

#include <cstdlib>

#include "backend/cuda/gpu.h"
#include "core/error.h"
#include "core/system.h"
#include "formats/names.h"
#include "parallel/process_group.h"

namespace abyssal {

Settings::Settings(const Options& options) : Settings(options, seat_of(options)) {}

std::optional<int> Settings::bounded(const char* name, std::optional<int> value, int least,
                                     int most) {
  require(!value || (*value >= least && *value <= most), name, " must be from ", least, " to ",
          most, ", not ", value.value_or(0));
  return value;
}

int Settings::choice(const char* name, const std::string& value,
                     std::initializer_list<const char*> allowed) {
  std::string listed;
  for (int index = 0; const char* each : allowed) {
    if (value == each) return index;
    ++index;
    listed += concat(index == 1 ? "" : index == std::ssize(allowed) ? " or " : ", ", each);
  }
  fail(name, " must be ", listed, ", not ", quote(value));
}

std::optional<int> Settings::parse_gpu() const {
  constexpr int kMaxGpus = 64;
  const std::string& device = given.device;
  if (device == "cpu" || given.plugin) return {};
  require(!device.starts_with("torch:"), "device ", quote(device),
          " is in the Python package, and not in the C++ library");
  if (device == "cuda") return seat.local_rank > 0 ? seat.local_rank % cuda::count_devices() : 0;
  for (int ordinal = 0; ordinal < kMaxGpus; ++ordinal) {
    if (device == concat("cuda:", ordinal)) return ordinal;
  }
  fail("device must be cpu, cuda, one of several GPUs such as cuda:1, or torch:NAME, not ",
       quote(device));
}

std::string Settings::forced_isa() const {
  const char* variable = std::getenv("ABYSSAL_ISA");
  return given.isa.empty() && variable != nullptr ? variable : given.isa;
}

int Settings::parse_threads() const {
  constexpr int kMaxThreads = 1024;
  const int wanted =
      given.threads ? *given.threads : available_cores("/", seat.core_sharers, seat.local_ranks);
  return *bounded("threads", wanted, 1, kMaxThreads);
}

// FP16 is kept where it is published, but narrowing to it could overflow.
std::optional<WeightFormat> Settings::parse_weights() const {
  choice("weights", given.weights, {"auto", "f32", "bf16", "fp8", "q8", "q4"});
  return weight_format_named(given.weights);
}

std::optional<CacheFormat> Settings::parse_cache() const {
  choice("cache", given.cache, {"auto", "f32", "bf16", "fp8", "q8"});
  return cache_format_named(given.cache);
}

// The most depends on the model's drafter.
std::optional<int> Settings::parse_drafts() const {
  require(given.draft_tokens.value_or(0) >= 0, "draft_tokens must be 0 or more, not ",
          given.draft_tokens.value_or(0));
  return given.draft_tokens;
}

std::optional<double> Settings::parse_beta_fast() const {
  const std::optional<double> value = given.yarn_beta_fast;
  require(!value || (*value > 0 && *value <= 1e6),
          "yarn_beta_fast must be above 0 and at most 1000000, not ", value.value_or(0));
  return value;
}

std::optional<int64_t> Settings::parse_memory() const {
  if (!given.memory) return {};
  require(*given.memory >= 1 << 20, "memory is counted in bytes, so ", *given.memory,
          " is too little: give a size such as 48GiB");
  return given.memory;
}

std::optional<int64_t> Settings::parse_hot_experts() const {
  const int64_t bytes = given.hot_experts.value_or(0);
  require(gpu || bytes == 0, "hot_experts needs device=cuda");
  require(gpu || given.stream_rows.value_or(0) == 0, "stream_rows needs device=cuda");
  require(bytes == 0 || bytes >= 1 << 12, "hot_experts is counted in bytes, so ", bytes,
          " is too little: give a size such as 8GiB");
  return experts == Experts::kCpu ? bytes : given.hot_experts;
}

int64_t Settings::parse_disk_cache() const {
  const int64_t size = given.disk_cache_size.value_or(32L << 30);
  if (!given.disk_cache) {
    require(!given.disk_cache_size, "disk_cache_size needs disk_cache, which names the folder");
    return 0;
  }
  const std::string& folder = given.disk_cache->native();
  require(!folder.empty() && folder.find('\0') == folder.npos,
          "disk_cache must name a folder, not ", quote(folder));
  require(size >= 1 << 16, "disk_cache_size is counted in bytes, so ", size,
          " is too little: give a size such as 32GiB");
  require(is_on_cpu(), "disk_cache needs device=cpu, and is not supported on ",
          quote(given.device));
  require(seat.ranks == 1, "disk_cache is not supported with several ranks");
  return size;
}

std::optional<int64_t> Settings::memory_left() const {
  return memory ? std::optional(*memory - resident_memory()) : std::nullopt;
}

}  // namespace abyssal
