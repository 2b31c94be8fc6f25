#include "core/format_names.h"

#include <algorithm>
#include <array>
#include <span>

namespace abyssal {
namespace {

constexpr std::array<std::string_view, 10> kWeightNames = {"q4",   "q8",  "q5",   "q4_k", "q5_k",
                                                           "q6_k", "fp8", "bf16", "f16",  "f32"};
constexpr std::array<std::string_view, 5> kCacheNames = {"q8", "fp8", "bf16", "f16", "f32"};

template <typename Format>
std::optional<Format> find(std::span<const std::string_view> names, std::string_view name) {
  const auto found = std::find(names.begin(), names.end(), name);
  if (found == names.end()) return std::nullopt;
  return static_cast<Format>(found - names.begin());
}

}  // namespace

std::string_view name_of(WeightFormat format) { return kWeightNames[static_cast<int>(format)]; }
std::string_view name_of(CacheFormat format) { return kCacheNames[static_cast<int>(format)]; }

std::optional<WeightFormat> weight_format_named(std::string_view name) {
  return find<WeightFormat>(kWeightNames, name);
}

std::optional<CacheFormat> cache_format_named(std::string_view name) {
  return find<CacheFormat>(kCacheNames, name);
}

}  // namespace abyssal
