#pragma once

#include "model/engram/hash.h"
#include "model/workspace.h"

namespace abyssal {

// DeepSeek V4.1's memory of n-grams. Before some layers, rows of a vast table are projected to a
// value and to a key for each stream, which takes as much of the value as it agrees with that key.
//
// The rows follow from the tokens alone, so they are read while the earlier layers run.
class Engram {
 public:
  static void add_weights(const WeightScope& layer, const ModelConfig& config, int table);

  Engram(const Workspace& workspace, const Loader& weights);

  void prepare();  // Starts the reads for the workspace's batch.
  // Comes before every layer, and does nothing for most.
  void add_to(int layer, Tensor stream) const;

 private:
  struct Memory {
    NgramHash hash;
    std::unique_ptr<Matrix> projection;
    Owned<float> weights;  // [streams, hidden]
  };

  void find_rows(const NgramHash& hash);
  // Where bring() puts the values of those rows of the batch, on the device.
  Tensor found(int table, int rows) const;
  void bring(int table, int first, int rows) const;

  const Workspace& workspace_;
  const EngramConfig& config_;
  RowStore& tables_;
  Range columns_;                 // This rank's, of a token's rows end to end,
  Range heads_;                   // and the rows that they meet.
  std::vector<int32_t> classes_;  // By token id.
  std::vector<Memory> memories_;
  std::vector<int32_t> rows_;
};

}  // namespace abyssal
