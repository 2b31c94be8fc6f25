// GGUF names the way in which text is cut before merging, and doesn't spell it out.
#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace abyssal::gguf {

struct Splitting {
  std::vector<std::string_view> names;  // As tokenizer.ggml.pre has them.
  std::vector<std::string> patterns;    // Each cuts the pieces that those before it left.
  bool whole_words = false;             // A piece that is a token needs no merges.
  bool adds_bos = false;                // Unless the file says otherwise.
  bool composes = false;                // To Unicode's NFC.
};

std::vector<Splitting> splittings();

}  // namespace abyssal::gguf
