#pragma once

#include "backend/backend.h"
#include "checkpoint/config.h"

namespace abyssal {

// Logits are made for at most this many rows at a time, since each is as wide as the vocabulary.
constexpr int kLogitRows = 32;

// Every tensor of a forward pass, at its largest, laid end to end from `memory`. With null memory
// it only counts the bytes. Those that a model has no use for are empty.
struct Activations {
  Activations(const ModelConfig& config, int rows, void* memory);

  int64_t bytes = 0;

  IndexTensor tokens;
  IndexTensor output_rows;
  Tensor angles;

  Tensor stream;  // The residual stream.
  Tensor kept;    // The states of its output rows.
  Tensor normed;
  Tensor branch;  // What attention or an MLP adds to the stream.

  Tensor projected;  // MLA: [queries or their latent | latent | rotary key]. GQA: [q | k | v].
  Tensor queries;
  Tensor absorbed;  // Queries, and then attention's result, in the latent space.
  Tensor attended;

  Tensor index_keys;
  Tensor index_queries;
  Tensor index_head_weights;
  IndexTensor selection;

  Tensor router_logits;
  Routing routing;
  Tensor shared;  // The shared expert's output, when the routed ones are elsewhere.

  Tensor states;  // Of every row, for the draft layer.
  IndexTensor state_rows;
  Tensor joined;  // [embedding | state].

  Tensor logits;
};

CacheSpec cache_spec(const ModelConfig& config, CacheFormat format);
CacheSpec index_cache_spec(const ModelConfig& config, CacheFormat format);

// What a back end must be ready for.
Limits limits_of(const ModelConfig& config, int rows, int context);

}  // namespace abyssal
