#pragma once

#include "backend/host/host_index_cache.h"
#include "ops/argument.h"

namespace abyssal::ops {

// A caller's index keys, each one a row. The kernels want keys in their lanes, so a thread turns 64
// at a time into its own scratch, where they serve every head of every query.
class ForeignKeys final : public IndexKeys {
 public:
  ForeignKeys(const KeyGrid& grid, int width);

  PackedMatrix tile(std::span<const PageId> pages, int first, int count,
                    std::byte* scratch) const override;

 private:
  KeyGrid grid_;
};

}  // namespace abyssal::ops
