// The tensor types of GGUF, under ggml's numbers and names.
#pragma once

#include <string>

#include "checkpoint/weight_source.h"

namespace abyssal::gguf {

struct Type {
  uint32_t number;
  const char* name;
  WeightFormat format;  // Holds its values exactly.
  int columns;          // Of one of its blocks.
  int bytes;
  // Writes a block as `columns` / 32 of ours. Floats have none.
  void (*decode)(const std::byte* in, CodedBlock* out) = nullptr;
};

// Null for one that we don't read.
const Type* find_type(uint32_t number);
std::string type_name(uint32_t number);
std::string supported_types();

}  // namespace abyssal::gguf
