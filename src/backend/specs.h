// Plain descriptions that the model hands to a back end.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "core/numbers.h"
#include "formats/panels.h"

namespace abyssal {

constexpr int kPageTokens = 64;  // A model with compressed caches has a multiple of this.

// A segment this short is a decode step, perhaps with drafts. On a CPU each of its rows gets the
// very bits that it would get alone.
constexpr int kMaxDecodeRows = 8;

// What a KV cache keeps of a token: `groups` records, each of two parts. Each record serves an
// equal share of the query heads.
struct RecordSpec {
  enum class Kind : uint8_t {
    kLatent,    // [latent | rotary key]. The whole is the key, and the latent is also the value.
    kKeyValue,  // [key | value].
    kIndexKey,  // [key], for the indexer. It is kept in f32, q8, or otherwise fp8.
    kShared,    // [content | rotary part]. The whole is both key and value.
    kCompressorInput,  // [values | gates], in f32, for Operations::compress.
  };

  Kind kind = Kind::kLatent;
  CacheFormat format = CacheFormat::kF32;
  int groups = 1;
  int first_width = 0;
  int second_width = 0;
  int ratio = 1;   // Tokens to a record. The last of them writes it, and is the first to see it.
  int window = 0;  // If not 0, a token reads only the latest so many, from its sliding pages.
  int page_tokens = kPageTokens;  // The same for all caches of a model.
  bool bidirectional = false;     // With a window: every row of a segment sees what its last does.

  constexpr bool latent() const { return kind == Kind::kLatent; }
  constexpr int width() const { return first_width + second_width; }
  constexpr int key_width() const { return kind == Kind::kKeyValue ? first_width : width(); }
  constexpr int value_offset() const { return kind == Kind::kKeyValue ? first_width : 0; }
  constexpr int value_width() const { return latent() ? first_width : width() - value_offset(); }

  constexpr int records_in(int tokens) const { return tokens / ratio; }
  // Compressor inputs are large, so a page keeps only its latest, in a ring. That has room for
  // drafts, which must not overwrite what is needed if they are rejected.
  constexpr int page_records() const {
    return kind == Kind::kCompressorInput ? std::min(page_tokens, window + kMaxDecodeRows)
                                          : records_in(page_tokens);
  }
};

constexpr int kMaxPooledInputs = 128;  // Of one compressed record.
constexpr int kMaxIndexHeads = 128;

enum class RopeLayout : uint8_t {
  kInterleaved,  // Pair i is (x[2i], x[2i + 1]).
  kHalfSplit,    // Pair i is (x[i], x[i + width / 2]).
};

struct RouterSpec {
  enum class Scoring : uint8_t { kSoftmax, kSigmoid, kSqrtSoftplus };

  Scoring scoring = Scoring::kSoftmax;
  int groups = 1;
  int groups_kept = 1;
  int keys_per_group_score = 1;  // A group ranks by the sum of its best one or two keys.
  bool normalize = false;        // Make the chosen scores sum to one, before scaling.
  float scale = 1;
};

constexpr int kMaxStreams = 8;

// Manifold-constrained hyper-connections: a residual of several streams, which each branch reads
// and writes with weights of its own, the "mix". A row of that is
//
//   [n weights to read with | n to write with | n x n that carry stream i into stream j]
//
// or, for what only reads, the first n alone.
struct StreamSpec {
  int streams = 1;     // n. With 1, the residual is a plain sum.
  int iterations = 0;  // Of Sinkhorn's, which makes the n x n doubly stochastic.
  float epsilon = 0;
  float norm_epsilon = 0;

  constexpr int mix_width() const { return streams * (2 + streams); }
};

// How a device samples one token, with its random number. Top-k, then top-p, then min-p each keep
// the likeliest tokens, with ties going to the lowest ids. `point` says how far through their
// weight, from the likeliest on, the token lies.
struct SamplingParams {
  float temperature = 0;  // 0: the likeliest.
  int top_k = 0;          // 0: all.
  float top_p = 1;
  float min_p = 0;
  double point = 0;  // In [0, 1).
};

constexpr int32_t kNotDrawn = -1;
constexpr float kLeftOut = -1e30F;  // The logit of a token that a draft was not to be.

// What a back end rounds to 16 bits on its way into a product.
struct Rounding {
  bool products =
      false;  // The inputs of FP8 and BF16 weights, and the queries of 8-bit index keys.
  bool attention = false;  // Queries, keys and values, unless the cache is float32.
  // A product with BF16, FP8, q8 or q4 weights is BF16 throughout: inputs, weights and results.
  // Attention and the indexer, with their own products, round nothing.
  bool whole_products = false;

  bool operator==(const Rounding&) const = default;
};

// For a device that compiles each shape anew.
struct StaticShapes {
  std::vector<int> rows;  // Rising. Every pass is padded to one of these, or to the most rows.
  bool warm_up = false;   // Whether to run them all when the model is loaded.
};

constexpr int padded_width(int width) { return round_up(width, kBlockColumns); }

// Upper bounds on every call, from which a back end sizes its scratch once.
struct Limits {
  int rows = 0;
  int context = 0;       // Tokens in one sequence.
  int input_width = 0;   // Columns of one product over all its heads, each padded to 32.
  int hidden_width = 0;  // MLP activations of one token over all its experts, each padded to 32.
  int experts = 0;
  int experts_per_token = 0;
  int record_width = 0;
  int expanded_width = 0;  // An expanded key and its value together; 0 without MLA.
  bool indexed = false;
  int stream_width = 0;   // One residual stream, padded to 32.
  int mix_width = 0;      // 0 without hyper-connections.
  int window = 0;         // The widest of any cache.
  int expert_rows = 0;    // For a CPU's experts in RAM, if that is more than `rows`.
  int streamed_rows = 0;  // For experts on disk, and for operations that need no scratch.

  constexpr int batch_rows() const { return std::max({rows, expert_rows, streamed_rows}); }

  // For a product whose input has that many heads of that width.
  constexpr void allow_input(int heads, int width) {
    input_width = std::max(input_width, heads * padded_width(width));
  }
};

}  // namespace abyssal
