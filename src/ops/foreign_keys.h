#pragma once

#include "backend/host/host_index_cache.h"
#include "ops/argument.h"

namespace abyssal::ops {

// Where one thing of each token lies.
struct TokenGrid {
  const std::byte* data = nullptr;
  int64_t page_stride = 0;
  int64_t token_stride = 0;
};

// A caller's index keys, each one a row. The kernels want keys in their lanes, so a thread turns 64
// at a time into its own scratch, where they serve every head of every query.
class ForeignKeys final : public IndexKeys {
 public:
  // Only FP8 has scales.
  ForeignKeys(DType dtype, int width, int page_tokens, TokenGrid keys, TokenGrid scales = {});

  PackedMatrix tile(std::span<const PageId> pages, int first, int count,
                    std::byte* scratch) const override;

 private:
  int page_tokens_;
  TokenGrid keys_;
  TokenGrid scales_;
};

}  // namespace abyssal::ops
