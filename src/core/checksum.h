#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>

namespace abyssal {

// XXH3, which is the same on every machine and so may be stored or sent. It runs at memory speed.
uint64_t checksum(std::span<const std::byte> bytes, uint64_t seed = 0);

inline uint64_t checksum(std::string_view text) { return checksum(std::as_bytes(std::span(text))); }

}  // namespace abyssal
