#pragma once

#include <span>
#include <vector>

#include "model/config.h"

namespace abyssal {

// One layer's hash functions. Each takes the classes of an n-gram's tokens to a row of its own run
// of the table, whose length is a prime.
struct NgramHash {
  // `classes` ends with the token's own. `out` gets a row for each head, shortest n-grams first.
  void find_rows(std::span<const int32_t> classes, int32_t* out) const;
  int64_t rows() const;

  std::vector<uint64_t> multipliers;  // For the token itself, the one before, and so on.
  std::vector<int32_t> primes;
};

std::vector<NgramHash> ngram_hashes(const EngramConfig& config);

}  // namespace abyssal
