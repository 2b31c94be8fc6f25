// As FIPS 180-4 gives it.
#include "core/sha256.h"

#include <algorithm>
#include <bit>
#include <cmath>

namespace abyssal {
namespace {

constexpr size_t kShaBlockBytes = 64;

using ShaState = std::array<uint32_t, 8>;

// The first 32 bits after the point, of the square and the cube roots of the first primes.
struct ShaConstants {
  ShaConstants() {
    const auto fraction = [](double root) {
      return static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32));
    };
    for (size_t found = 0, number = 2; found < rounds.size(); ++number) {
      size_t divisor = 2;
      while (number % divisor != 0) ++divisor;
      if (divisor < number) continue;
      if (found < start.size()) start[found] = fraction(std::sqrt(number));
      rounds[found++] = fraction(std::cbrt(number));
    }
  }

  ShaState start{};
  std::array<uint32_t, 64> rounds{};
};

void absorb_block(const ShaConstants& constants, std::string_view block, ShaState& state) {
  using std::rotr;
  std::array<uint32_t, 64> words{};
  for (size_t i = 0; i < kShaBlockBytes; ++i)
    words[i / 4] = words[i / 4] << 8 | static_cast<uint8_t>(block[i]);
  for (size_t i = 16; i < words.size(); ++i) {
    const uint32_t x = words[i - 15];
    const uint32_t y = words[i - 2];
    words[i] = words[i - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ x >> 3) + words[i - 7] +
               (rotr(y, 17) ^ rotr(y, 19) ^ y >> 10);
  }
  ShaState next = state;
  for (size_t i = 0; i < words.size(); ++i) {
    const auto [a, b, c, d, e, f, g, h] = next;
    const uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                           constants.rounds[i] + words[i];
    const uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    next = {first + second, a, b, c, d + first, e, f, g};
  }
  for (size_t i = 0; i < state.size(); ++i) state[i] += next[i];
}

}  // namespace

Digest sha256(std::string_view bytes) {
  static const ShaConstants constants;
  const size_t whole = bytes.size() / kShaBlockBytes * kShaBlockBytes;
  std::string tail = std::string(bytes.substr(whole)) + '\x80';
  while ((tail.size() + 8) % kShaBlockBytes != 0) tail += '\0';
  for (int shift = 56; shift >= 0; shift -= 8)
    tail += static_cast<char>(uint64_t{bytes.size()} * 8 >> shift);

  ShaState state = constants.start;
  for (std::string_view blocks : {bytes.substr(0, whole), std::string_view(tail)}) {
    for (; !blocks.empty(); blocks.remove_prefix(kShaBlockBytes))
      absorb_block(constants, blocks, state);
  }
  Digest digest{};
  for (size_t i = 0; i < digest.size(); ++i) digest[i] = state[i / 4] >> (24 - i % 4 * 8);
  return digest;
}

std::string to_hex(const Digest& digest) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (const uint8_t byte : digest) text += {kDigits[byte >> 4], kDigits[byte & 15]};
  return text;
}

}  // namespace abyssal
