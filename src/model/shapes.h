#pragma once

#include <string>

#include "abyssal/options.h"

namespace abyssal {

// The text of a config.json with that published model's dimensions.
std::string shape_config(const Shape& shape, bool draft_layer = false);

}  // namespace abyssal
