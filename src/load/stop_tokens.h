#pragma once

#include <filesystem>
#include <optional>

#include "abyssal/request.h"

namespace abyssal {

// The id of the `eos_token` that a folder's tokenizer files name, if any. Some chat models name the
// end of a turn only there.
std::optional<Token> tokenizer_eos(const std::filesystem::path& folder);

}  // namespace abyssal
