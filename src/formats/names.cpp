#include "formats/names.h"

#include <algorithm>
#include <array>

namespace abyssal {
namespace {

constexpr std::array<std::string_view, 5> kCacheNames = {"q8", "fp8", "bf16", "f16", "f32"};

}  // namespace

std::string_view name_of(WeightFormat format) { return traits(format).name; }
std::string_view name_of(CacheFormat format) { return kCacheNames[static_cast<int>(format)]; }

std::optional<WeightFormat> weight_format_named(std::string_view name) {
  const FormatTraits* found = std::ranges::find(kFormats, name, &FormatTraits::name);
  return found == std::end(kFormats) ? std::nullopt : std::optional(found->format);
}

std::optional<CacheFormat> cache_format_named(std::string_view name) {
  const auto* found = std::ranges::find(kCacheNames, name);
  if (found == kCacheNames.end()) return std::nullopt;
  return static_cast<CacheFormat>(found - kCacheNames.begin());
}

}  // namespace abyssal
