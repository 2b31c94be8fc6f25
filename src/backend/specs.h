// Plain descriptions that the model hands to a back end.
#pragma once

#include <cstdint>

#include "core/formats.h"

namespace abyssal {

// One layer's cache. Each token has `groups` records, each of two parts, and each record serves an
// equal share of the query heads.
struct CacheSpec {
  enum class Record : uint8_t {
    kLatent,    // [latent | rotary key]. The whole is the key, and the latent is also the value.
    kKeyValue,  // [key | value].
    kIndexKey,  // [key], for the indexer. It is kept in f32, q8, or otherwise fp8.
  };

  Record record = Record::kLatent;
  CacheFormat format = CacheFormat::kF32;
  int groups = 1;
  int first_width = 0;
  int second_width = 0;

  bool latent() const { return record == Record::kLatent; }
  int width() const { return first_width + second_width; }
  int key_width() const { return latent() ? width() : first_width; }
  int value_offset() const { return latent() ? 0 : first_width; }
  int value_width() const { return latent() ? first_width : second_width; }
};

constexpr int kMaxIndexHeads = 128;

enum class RopeLayout : uint8_t {
  kInterleaved,  // Pair i is (x[2i], x[2i + 1]).
  kHalfSplit,    // Pair i is (x[i], x[i + width / 2]).
};

struct RouterSpec {
  enum class Scoring : uint8_t { kSoftmax, kSigmoid };

  Scoring scoring = Scoring::kSoftmax;
  int groups = 1;
  int groups_kept = 1;
  int keys_per_group_score = 1;  // A group ranks by the sum of its best one or two keys.
  bool normalize = false;        // Make the chosen scores sum to one, before scaling.
  float scale = 1;
};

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
};

}  // namespace abyssal
