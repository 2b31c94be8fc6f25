#include "core/error.h"

#include <algorithm>
#include <array>
#include <iomanip>

namespace abyssal {

std::string quote(std::string_view text) {
  constexpr size_t kEnd = 160;
  std::string shown = text.size() <= 2 * kEnd
                          ? std::string(text)
                          : concat(text.substr(0, kEnd), "...", text.substr(text.size() - kEnd));
  std::ranges::replace_if(
      shown, [](unsigned char c) { return c < 0x20 || c == 0x7F; }, '?');
  return concat('\'', shown, '\'');
}

std::string format_bytes(int64_t bytes) {
  constexpr std::array kUnits = {"bytes", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return concat(std::fixed, std::setprecision(unit == 0 ? 0 : 1), amount, ' ', kUnits[unit]);
}

}  // namespace abyssal
