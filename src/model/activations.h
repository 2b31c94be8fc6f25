#pragma once

#include "backend/operations.h"
#include "model/arena.h"
#include "model/config.h"
#include "model/paging.h"

namespace abyssal {

// Logits are made for at most this many rows at a time, since each is as wide as the vocabulary.
constexpr int kLogitRows = 32;

// The tensors of a forward pass, at their largest, but for attention's own. Those that a model has
// no use for are empty.
struct Activations {
  Activations(const ModelConfig& config, Arena& arena);

  IndexTensor tokens;  // Counted from this rank's first, and -1 for another rank's.
  IndexTensor output_rows;
  IndexTensor token_ids;         // As they are, for routing. These are of all rows,
  IndexTensor output_token_ids;  // and these of the output rows.
  IndexTensor each_row;          // 0, 1, 2 and so on, with which gather_rows copies.

  Tensor stream;  // The residual stream, or with hyper-connections several side by side.
  Tensor kept;    // Its output rows.
  Tensor mix;
  Tensor normed;
  Tensor branch;  // What attention or an MLP adds to the stream.

  Tensor router_logits;
  Routing routing;

  std::vector<Tensor> engram_rows;  // For each table.
  Tensor engram_memory;             // [a key for each stream | value]

  Tensor states;  // Of every row, for the drafter.
  IndexTensor state_rows;
  Tensor joined;         // [embedding | state], or with hyper-connections the state alone.
  Tensor draft_logits;   // DSpark's, at one place of the blocks,
  Tensor transitions;    // and what its Markov head adds to them,
  Tensor markov_states;  // from these.

  Tensor logits;
};

// Rows of the stream as [rows, streams, hidden].
inline Tensor streams_of(const ModelConfig& config, Tensor stream) {
  return stream.columns(0, config.stream_width()).split_heads(config.residual.streams);
}

// Of these and of attention's, with the rows of Capacity.
int64_t activation_bytes(const ModelConfig& config, int rows, int batch_rows);

// The optional operations that a device must have.
std::vector<std::string_view> operations_needed(const ModelConfig& config);

// What a device must be ready for.
Limits limits_of(const ModelConfig& config, int rows, int context, const Capacity& capacity = {});

}  // namespace abyssal
