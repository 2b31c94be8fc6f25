// A GGUF file's keys, as the files that lie beside published weights. The rest of the engine, and a
// converted folder, know only those.
#pragma once

#include "checkpoint/gguf/source.h"

namespace abyssal::gguf {

// Without `whole`, it reads only the header, and may lack what only running needs: the rotary
// frequencies that a tensor holds, and YaRN's `beta_fast`. That overrides the file's, if given.
std::string config_file(Source& source, bool whole, std::optional<double> beta_fast = {});
std::string generation_config_file(const Archive& archive);

// tokenizer.json and tokenizer_config.json, by name. None if there is no vocabulary.
std::map<std::string, std::string> tokenizer_files(const Archive& archive);

// The ends of a text and of a turn.
std::vector<int64_t> stop_tokens(const Archive& archive);

inline std::string to_text(const nlohmann::json& document, int indent = 2) {
  return document.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace abyssal::gguf
