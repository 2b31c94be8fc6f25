#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "abyssal/info.h"
#include "abyssal/options.h"

namespace abyssal {

enum class Phase { kPrefill, kDecode };

struct Workload {
  Phase phase = Phase::kDecode;
  int tokens = 0;  ///< For each sequence.
  int depth = 0;   ///< Tokens that each sequence has cached beforehand.
  int batch = 1;   ///< Sequences.

  bool operator==(const Workload&) const = default;
};

/// What the hardware can do with the threads and the instruction set of `Options`. On a GPU,
/// the tensor cores' 8-bit rate stands for both integer products, and their BF16 for the others.
struct Ceilings {
  double read_bytes_per_second = 0;          ///< Several far-apart streams a thread, from RAM.
  double f32_multiply_adds_per_second = 0;   ///< In registers.
  double int8_multiply_adds_per_second = 0;  ///< In registers, 4-bit by 8-bit, scaled every 32.
  double q8_multiply_adds_per_second = 0;    ///< In registers, 8-bit by 8-bit, unscaled.
  /// Of attention over an 8- or 16-bit cache: 16-bit integers on x86, and otherwise float32.
  double attention_multiply_adds_per_second = 0;
  /// Of FP8 and BF16 weights: float32, unless the instruction set rounds their inputs.
  double bf16_multiply_adds_per_second = 0;
};

/// Measures again and again, so that it can take turns with the work. On a CPU it holds 1 GiB.
class CeilingMeter {
 public:
  explicit CeilingMeter(const Options& options = {});
  CeilingMeter(CeilingMeter&&) noexcept;
  CeilingMeter& operator=(CeilingMeter&&) noexcept;
  ~CeilingMeter();

  Ceilings measure();  ///< Takes some tenths of a second.

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// Measures once.
Ceilings measure_ceilings(const Options& options = {});

/// The tokens a second that the ceilings allow, from the model's config alone. Decoding reads every
/// active weight, a prompt multiplies at the peak of each weight's format, and both then attend.
/// Benchmark::ceiling() counts instead what a loaded model really does.
double speed_limit(const ModelSource& model, const Options& options, const Workload& workload,
                   const Ceilings& ceilings);

/// All calls of one operation in a run.
struct OperationProfile {
  std::string operation;  ///< Such as "attend" or "linear q4 2048x2048".
  int64_t calls = 0;
  double seconds = 0;
  int64_t bytes = 0;  ///< Of the weights or records that it needs, or else of its input.
  int64_t multiply_adds = 0;
  double least_seconds = 0;  ///< For each call, by the bandwidth or by the arithmetic.
};

/// One call of an operation on a CPU.
struct OperationTrace {
  std::string operation;
  int64_t bytes = 0;          ///< Of weights and records.
  double serial_seconds = 0;  ///< Outside its parallel regions, since the operation before.
  std::vector<std::vector<double>> regions;  ///< The seconds of each task, in the order they start.
};

/// Times forward passes over random tokens, as llama-bench does: logits are computed for the last
/// token of a prompt and for every decoded one, and nothing is sampled. Depth is reached by filling
/// the cache with random records.
class Benchmark {
 public:
  /// `options.max_context` must cover batch * (depth + tokens), each sequence rounded up to a page:
  /// 64 tokens, or DeepSeek V4's 256.
  explicit Benchmark(const ModelSource& model, const Options& options = {},
                     const Progress& progress = {});
  Benchmark(Benchmark&&) noexcept;
  Benchmark& operator=(Benchmark&&) noexcept;
  ~Benchmark();

  const ModelInfo& info() const;
  ExpertReads expert_reads() const;
  ExpertShares expert_shares() const;

  /// One run, counted over all its sequences.
  double tokens_per_second(const Workload& workload);
  /// One run, by operation, the slowest first.
  std::vector<OperationProfile> profile(const Workload& workload, const Ceilings& ceilings);
  /// The tokens a second if each product and each attention took only as long as its bytes or its
  /// arithmetic, and all else no time. To count those, it runs a workload that isn't the last one.
  double ceiling(const Workload& workload, const Ceilings& ceilings);
  /// One run that is cut into tasks for all the threads, and done by one. So there may be more
  /// threads than cores.
  std::vector<OperationTrace> trace(const Workload& workload);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// One layer's attention over the cache, in one decode step of one sequence.
struct AttentionTiming {
  int depth = 0;
  int next_n = 0;              ///< Query tokens.
  double indexer_seconds = 0;  ///< With the top-k.
  double sparse_seconds = 0;   ///< Attention over the selected records, without the indexer.
  double dense_seconds = 0;    ///< Attention over all records.
  int64_t indexer_multiply_adds = 0;
};

/// Times every pair of a depth and a `next_n` (1 to 8), as the median of `repeats` runs after one
/// to warm up. The model must have sparse attention. Only its config is read: records and queries
/// are random.
std::vector<AttentionTiming> time_attention(const ModelSource& model,
                                            const std::vector<int>& depths,
                                            const std::vector<int>& next_n, int repeats,
                                            const Options& options = {},
                                            const Progress& progress = {});

}  // namespace abyssal
