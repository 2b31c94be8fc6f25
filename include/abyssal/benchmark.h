#pragma once

#include <cstdint>
#include <memory>

#include "abyssal/info.h"
#include "abyssal/options.h"

namespace abyssal {

enum class Phase { kPrefill, kDecode };

struct Workload {
  Phase phase = Phase::kDecode;
  int tokens = 0;  ///< For each sequence.
  int depth = 0;   ///< Tokens that each sequence has cached beforehand.
  int batch = 1;   ///< Sequences.
};

/// Times forward passes over random tokens, as llama-bench does: logits are computed for the last
/// token of a prompt and for every decoded one, and nothing is sampled. Depth is reached by filling
/// the cache with random records.
class Benchmark {
 public:
  /// `options.max_context` must cover batch * (depth + tokens), each sequence rounded up to 64.
  explicit Benchmark(const ModelSource& model, const Options& options = {},
                     const Progress& progress = {});
  Benchmark(Benchmark&&) noexcept;
  Benchmark& operator=(Benchmark&&) noexcept;
  ~Benchmark();

  const ModelInfo& info() const;

  /// One run, counted over all its sequences.
  double tokens_per_second(const Workload& workload);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

/// What the hardware can do with the threads and the instruction set of `Options`.
struct Ceilings {
  double read_bytes_per_second = 0;          ///< Several far-apart streams a thread, from RAM.
  double f32_multiply_adds_per_second = 0;   ///< In registers.
  double int8_multiply_adds_per_second = 0;  ///< In registers, 4-bit by 8-bit, scaled every 32.
};

/// Takes about two seconds and 1 GiB.
Ceilings measure_ceilings(const Options& options = {});

}  // namespace abyssal
