#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace abyssal {

using Digest = std::array<uint8_t, 32>;

// For names that someone may try to make collide. Against accidents, checksum() is far quicker.
Digest sha256(std::string_view bytes);

std::string to_hex(const Digest& digest);

}  // namespace abyssal
