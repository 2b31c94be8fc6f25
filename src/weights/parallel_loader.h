#pragma once

#include <array>
#include <span>

#include "weights/weight_reader.h"

namespace abyssal {

// Reads and packs weights on many threads, so that some read while others pack.
class ParallelLoader {
 public:
  struct Job {
    const PlannedWeight* weight;
    std::byte* out;
  };
  using Advance = std::function<void(int64_t bytes)>;

  ParallelLoader(OpenWeight open, int threads, ReadBuffer::Way way);

  // `advance` is told, on this thread, of each so many bytes of the weights. It may throw.
  void load(std::span<const Job> jobs, const Advance& advance = {});
  void load(const PlannedWeight& weight, std::byte* out) { load(std::array{Job{&weight, out}}); }

  ThreadPool& pool() { return pool_; }

 private:
  OpenWeight open_;
  int64_t read_bytes_;
  ThreadPool pool_;
  std::vector<ReaderScratch> scratch_;
};

}  // namespace abyssal
