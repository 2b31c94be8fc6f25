#pragma once

#include "abyssal/ops.h"
#include "backend/host/host_backend.h"
#include "core/memory.h"
#include "ops/gpu.h"

namespace abyssal::ops {

constexpr int kMaxHeads = 4096;

// Scratch that only grows, so that a call like the last finds it ready.
class Scratch {
 public:
  template <typename T>
  View<T> view(int rows, int width) {
    if (const int64_t bytes = int64_t{rows} * width * sizeof(T); bytes > bytes_) {
      memory_ = Mapping(bytes);
      bytes_ = bytes;
    }
    return View<T>::contiguous(memory_.as<T>(), rows, width);
  }

 private:
  Mapping memory_;
  int64_t bytes_ = 0;
};

struct Operators::Impl {
  explicit Impl(const Options& options);

  // Makes the back end ready for queries that read up to `keys` keys.
  void reserve(int keys);
  // A page table in which page i is i.
  std::span<const PageId> pages_in_order(int count);

  Array make_result(DType dtype, std::vector<int64_t> shape, int row_alignment = 1) const;

  // Exactly one of these two is set.
  std::unique_ptr<Gpu> gpu;
  std::unique_ptr<HostBackend> backend;
  Scratch queries;
  Scratch per_head;  // Attention's statistics, or the indexer's head weights.
  Scratch per_key;   // Attention's selection, or the indexer's scores.
  Scratch gathered;  // The selected records of V4's caches.

 private:
  int reserved_keys_ = 0;
  std::vector<PageId> in_order_;
};

}  // namespace abyssal::ops
