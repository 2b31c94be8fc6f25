// The tensor types of GGUF, under the numbers and names of ggml and of ik_llama.cpp.
#pragma once

#include <span>
#include <string>

#include "checkpoint/gguf/stored_block.h"

namespace abyssal::gguf {

constexpr uint32_t kInt32 = 26;  // The type of tables, which are read as floats.

struct Type {
  // Where the format has a scale for each row, the row starts with it.
  int scale_bytes() const {
    const FormatTraits& own = traits(format);
    return own.span == ScaleSpan::kRow ? own.scale_bytes() / kPanelRows : 0;
  }
  int64_t row_bytes(int64_t row_columns) const {
    return scale_bytes() + row_columns / columns * bytes;
  }

  uint32_t number;
  const char* name;
  WeightFormat format;  // Holds its values exactly.
  int columns;          // Of one of its blocks.
  int bytes;            // Of each row in one.
  // Writes a row of a block as `columns` / 32 of ours, which start as zeros. Floats have none.
  void (*decode)(StoredBlock in, CodedBlock* out) = nullptr;
  int rows = 1;  // Interleaved in a block.
};

std::span<const Type> ggml_types();
std::span<const Type> ik_types();

// Null for one that we don't read.
const Type* find_type(uint32_t number);
std::string type_name(uint32_t number);

}  // namespace abyssal::gguf
