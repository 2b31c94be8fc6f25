#include "model/engram/hash.h"

#include <array>
#include <bit>
#include <numeric>

namespace abyssal {
namespace {

constexpr uint32_t kSeedPerLayer = 10007;

// NumPy's default_rng(seed), from which training drew the multipliers and which no checkpoint
// stores: PCG64, seeded through SeedSequence.
class NumpyGenerator {
 public:
  explicit NumpyGenerator(uint32_t seed) {
    const std::array<uint64_t, 4> words = spread(seed);
    increment_ = join(words[2], words[3]) << 1 | 1;
    state_ = increment_ + join(words[0], words[1]);
    next();
  }

  // As integers(0, bound) for a bound past 2^32, by Lemire's method.
  uint64_t below(uint64_t bound) {
    while (true) {
      const Wide product = Wide{next()} * bound;
      if (static_cast<uint64_t>(product) >= -bound % bound)
        return static_cast<uint64_t>(product >> 64);
    }
  }

 private:
  using Wide = __uint128_t;

  struct Scrambler {
    uint32_t operator()(uint32_t value) {
      value ^= factor;
      value *= factor *= step;
      return value ^ value >> 16;
    }

    uint32_t factor;
    uint32_t step;
  };

  static Wide join(uint64_t high, uint64_t low) { return Wide{high} << 64 | low; }

  static std::array<uint64_t, 4> spread(uint32_t seed) {
    Scrambler in{0x43B0D7E5, 0x931E8875};
    std::array<uint32_t, 4> pool = {in(seed), in(0), in(0), in(0)};
    for (const uint32_t& source : pool) {
      for (uint32_t& word : pool) {
        if (&word == &source) continue;
        word = 0xCA01F9DD * word - 0x4973F715 * in(source);
        word ^= word >> 16;
      }
    }
    Scrambler out{0x8B51F9DD, 0x58F38DED};
    std::array<uint64_t, 4> words{};
    for (int i = 0; i < 8; ++i) words[i / 2] |= uint64_t{out(pool[i % 4])} << i % 2 * 32;
    return words;
  }

  uint64_t next() {
    state_ = state_ * join(0x2360ED051FC65DA4, 0x4385DF649FCCF645) + increment_;
    return std::rotr(static_cast<uint64_t>(state_ >> 64 ^ state_), static_cast<int>(state_ >> 122));
  }

  Wide state_;
  Wide increment_;
};

bool is_prime(int64_t number) {
  for (int64_t divisor = 2; divisor * divisor <= number; ++divisor) {
    if (number % divisor == 0) return false;
  }
  return true;
}

}  // namespace

void NgramHash::find_rows(std::span<const int32_t> classes, int32_t* out) const {
  const auto term = [&](size_t back) { return classes.rbegin()[back] * multipliers[back]; };
  const size_t heads = primes.size() / (multipliers.size() - 1);
  uint64_t mixed = term(0);
  int32_t first_row = 0;
  for (size_t i = 0; i < primes.size(); first_row += primes[i++]) {
    if (i % heads == 0) mixed ^= term(1 + i / heads);
    out[i] = first_row + static_cast<int32_t>(mixed % primes[i]);
  }
}

int64_t NgramHash::rows() const { return std::reduce(primes.begin(), primes.end(), int64_t{0}); }

std::vector<NgramHash> ngram_hashes(const EngramConfig& config) {
  std::vector<NgramHash> hashes;
  int32_t candidate = config.least_buckets;
  for (const int layer : config.layers) {
    NgramHash& hash = hashes.emplace_back();
    NumpyGenerator generator(kSeedPerLayer * layer);
    // Odd, and so small that no product with a class overflows.
    for (int i = 0; i < config.longest; ++i)
      hash.multipliers.push_back(2 * generator.below(INT64_MAX / config.classes / 2) + 1);
    for (; std::ssize(hash.primes) < config.rows_per_token(); ++candidate) {
      if (is_prime(candidate)) hash.primes.push_back(candidate);
    }
  }
  return hashes;
}

}  // namespace abyssal
