// Several converters write DeepSeek V4.1 as "deepseek41". They differ mostly in Engram.
#pragma once

#include "checkpoint/gguf/archive.h"

namespace abyssal::gguf {

// Keys are whole, and tensors are without their block and ending. Empty: the layout has none.
struct V41Layout {
  std::string mark = {};  // A key that no earlier layout has.
  std::string layers = {};
  std::string longest = {};
  std::string heads = {};
  std::string head_width = {};
  std::string multipliers = {};
  std::string primes = {};
  std::string offsets = {};
  std::string pad_class = {};  // Without it, the file names the token.

  std::string table = {};  // Without it, kJoinedTables holds every layer's.
  std::string projection = {};
  std::string stream_norm = {};
  std::string key_norm = {};  // Without it, `stream_norm` is the product of the two.
};

constexpr const char* kJoinedTables = "per_layer_token_embd";
constexpr const char* kTokenMapKey = "deepseek41.engram.token_map";

bool is_v41(const Archive& archive);
// Its keys are config.json itself, and its tables are FP8 as published.
bool is_v41_of_ds4(const Archive& archive);

// Throws, with the layout's name, if it is one that we don't read. Some of those say "deepseek4".
void refuse_other_v41_layouts(const Archive& archive);
const V41Layout& v41_layout(const Archive& archive);

}  // namespace abyssal::gguf
