#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "core/read_buffer.h"
#include "core/thread_pool.h"
#include "weights/weight_plan.h"

namespace abyssal {

// A disk is at its fastest with several large reads under way, whatever the number of cores.
constexpr int64_t kDirectReadBytes = 1 << 20;
constexpr int direct_readers(int threads) { return std::clamp(threads, 8, 32); }

// One thread's, for any weight.
struct ReaderScratch {
  explicit ReaderScratch(ReadBuffer::Way way) : buffer(way) {}

  ReadBuffer buffer;
  // For weights that pass through floats: some rows as the source has them, and then one panel.
  std::vector<float> codes;
  std::vector<float> scales;
  std::vector<float> panel_codes;
  std::vector<float> panel_scales;
};

// Brings one weight from its file into its planned layout. It does so in units, such as panels,
// which threads may read at once.
class WeightReader {
 public:
  virtual ~WeightReader() = default;

  virtual int units() const = 0;
  virtual int64_t unit_bytes() const = 0;  // Roughly, in the file.
  // Clears the buffer, and takes the units from the file in as few reads as it can. `out` is the
  // start of the whole weight, and may hold anything.
  virtual void read(Range units, ReaderScratch& scratch, std::byte* out) const = 0;

  // How many units make a read of about that size.
  int units_in(int64_t bytes) const {
    const int64_t reads = ceil_div(units() * unit_bytes(), bytes);
    return static_cast<int>(ceil_div<int64_t>(units(), std::max<int64_t>(reads, 1)));
  }
};

// The result keeps what it needs of the weight. The pool serves only during the call.
using OpenWeight =
    std::function<std::unique_ptr<WeightReader>(const PlannedWeight& weight, ThreadPool& pool)>;

}  // namespace abyssal
