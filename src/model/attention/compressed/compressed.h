// DeepSeek V4's attention. Every layer sees a sliding window of tokens. Most also see "entries",
// each of which stands for several tokens: all of those at 128:1 (heavily compressed attention), or
// at 4:1 the ones that an indexer picks (compressed sparse attention). block.cpp has the forward
// pass.
//
// V4.1's entries are at 2:1 or 1:1 and always selected, but only a few layers make or select them.
#pragma once

#include "model/config.h"

namespace abyssal {

std::shared_ptr<const AttentionKind> read_compressed_attention(const Fields& fields,
                                                               const ModelConfig& model);
std::shared_ptr<const AttentionKind> read_shared_compressed_attention(const Fields& fields,
                                                                      const ModelConfig& model);

}  // namespace abyssal
