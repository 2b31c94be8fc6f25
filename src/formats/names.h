#pragma once

#include <optional>
#include <string_view>

#include "formats/traits.h"

namespace abyssal {

std::string_view name_of(WeightFormat format);
std::string_view name_of(CacheFormat format);

std::optional<WeightFormat> weight_format_named(std::string_view name);
std::optional<CacheFormat> cache_format_named(std::string_view name);

}  // namespace abyssal
