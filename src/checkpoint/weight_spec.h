// One weight as the model wants it, and where a checkpoint keeps it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <vector>

namespace abyssal {

// Decides a weight's lowest precision and where it may live.
enum class Role : uint8_t {
  kVector,  // Norm weights, biases and small tables: plain float32, by rows.
  kEmbedding,
  kAttention,
  kPerHead,  // A small matrix for each head, such as MLA's W_UK and W_UV.
  kIndexer,
  kCompressor,
  kRouter,
  kMlp,  // Dense layers and shared experts.
  kRoutedExpert,
  kHead,
  kDraftJoin,  // The draft layer's product of a token and a state.
  kLookup,     // Engram's table, whose rows stay as they are stored. See stored_rows.h.
};

// Engram's class of each token, which no checkpoint holds as a tensor.
constexpr const char* kTokenClasses = "engram.token_map";

// How tensor parallelism splits one axis of a weight among the ranks.
enum class ShardAxis : uint8_t {
  kNone,
  kHeads,
  kKeyHeads,
  kWidth,
  kExpertWidth,  // As kWidth, unless they hold whole experts.
};

// A tensor on disk.
struct Part {
  std::string tensor;
  int rows = 0;
  int columns = 0;  // 0: a vector of `rows` values.
  ShardAxis row_axis = ShardAxis::kNone;
  int index_bound = 0;  // If not 0, it is a table of whole numbers from 0 to below this.
};

// Head h is the source rows from h * stride + offset on.
struct HeadSlice {
  int stride = 0;
  int offset = 0;
  bool transposed = false;
};

struct WeightSpec {
  std::string name;
  Role role = Role::kVector;
  int layer = -1;  // -1: it is in none.
  int heads = 1;
  int rows = 0;  // Of each head.
  int columns = 0;
  std::vector<Part> parts;  // Stacked by rows, they are the source.
  HeadSlice slice;
  bool draft = false;         // Of the draft layer, whose weights come last.
  bool copy = false;          // Repeats another weight's values in another order.
  bool prefill_only = false;  // A decode step doesn't read it.
  bool reads_norm = false;    // It takes the output of the norm before its block.
  bool only_ranks = false;    // Of an indexer, so that a NaN in it would never reach the logits.
  bool keeps_fp4 = false;     // It was trained in FP4, so q4, q8 and FP8 could only lose.
  ShardAxis column_axis = ShardAxis::kNone;
  int expert = 0;  // The number of a routed one.

  // On a norm and on the matrices that alone read its output: those matrices. See
  // weights/balance.h.
  std::vector<Part> balanced;

  int64_t elements() const { return int64_t{heads} * rows * std::max(columns, 1); }
};

}  // namespace abyssal
