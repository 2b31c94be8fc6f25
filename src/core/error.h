#pragma once

#include <cstdint>
#include <sstream>
#include <string>
#include <string_view>

#include "abyssal/error.h"

namespace abyssal {

template <typename... Parts>
[[gnu::noinline]] std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <typename... Parts>
[[noreturn, gnu::cold]] void fail(const Parts&... parts) {
  throw Error(concat(parts...));
}

template <typename... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) fail(parts...);
}

// Outside text for a message: in quotes, on one line, and cut in the middle if it is very long.
std::string quote(std::string_view text);

// Such as "1.5 GiB".
std::string format_bytes(int64_t bytes);

}  // namespace abyssal
