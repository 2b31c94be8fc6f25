// Multi-head latent attention, from DeepSeek V2 on. block.cpp has its forward pass.
#pragma once

#include "model/config.h"

namespace abyssal {

std::shared_ptr<const AttentionKind> read_mla(const Fields& fields, const ModelConfig& model);
// With V3.2's indexer.
std::shared_ptr<const AttentionKind> read_sparse_mla(const Fields& fields,
                                                     const ModelConfig& model);

}  // namespace abyssal
