// An attention kind, such as MLA or GQA, brings its own weights, KV caches, scratch and sharding.
// The rest of the engine knows it only through these interfaces. gqa.cpp is the short example.
#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

#include "abyssal/benchmark.h"
#include "model/loader.h"
#include "model/weight_scope.h"

namespace abyssal {

// The attention of one layer.
class AttentionBlock : public Block {
 public:
  // The part of forward() that writes the KV caches.
  virtual void write_kv(const Pass& pass, const Norm& input) = 0;
};

struct PaddedBatch {
  const Batch& batch;
  int padded_rows = 0;              // 0: the batch runs as it is.
  std::optional<int> variant = {};  // If set, one of variants(), to be used whatever the batch.
  int first_row = 0;  // Of the long batch that this is a chunk of. Each layer prepares them anew.

  int rows() const { return padded_rows > 0 ? padded_rows : batch.rows(); }
};

// What the attention blocks of one model share: their scratch, and what they must know of a batch.
class AttentionWorkspace {
 public:
  virtual ~AttentionWorkspace() = default;

  // `caches` were made to the layer's specs, in their order. They and this outlive the block.
  // Layers come in order, so one may use the caches of an earlier one.
  virtual std::unique_ptr<AttentionBlock> make_block(int layer, const Loader& weights,
                                                     std::span<KvCache* const> caches) = 0;

  // Before each pass. Unlike the blocks, it may allocate and upload.
  virtual void prepare(Device& device, const PaddedBatch& batch) = 0;

  // Passes over padded batches of one size and variant must make the very same calls, since a
  // device may replay them as a graph. This gives the prepared batch's.
  virtual int variant() const { return 0; }
  // Those that a batch of so many rows can have, which a device with static shapes warms up.
  virtual std::vector<int> variants(int /*rows*/) const { return {0}; }
};

// The multiply-adds of one token's attention, over all layers.
struct AttentionCost {
  double with_records = 0;
  double with_weights = 0;  // Beyond one product with each weight.
};

// An indexer with that many heads picks the `top_k` records that each query sees.
struct Sparsity {
  int top_k = 0;  // 0: attention is dense.
  int index_heads = 0;
};

// Immutable. Layers count from 0, and the drafter's follow the last.
class AttentionKind {
 public:
  virtual ~AttentionKind() = default;

  virtual std::string_view name() const = 0;
  virtual int heads() const = 0;
  virtual Sparsity sparsity() const { return {}; }
  // The optional operations that its blocks call.
  virtual std::vector<std::string_view> needs() const { return {}; }

  virtual void add_weights(const WeightScope& scope, int layer) const = 0;
  virtual std::vector<RecordSpec> caches(int layer, CacheFormat format) const = 0;
  // Places all its scratch in the arena, which may be one that only counts.
  virtual std::unique_ptr<AttentionWorkspace> make_workspace(Arena& arena) const = 0;
  // To what its own products need. The caches are already counted.
  virtual void raise_limits(Limits& limits) const = 0;

  // Tensor parallelism: the narrower attention that one rank runs. The ranks' outputs are summed.
  virtual std::shared_ptr<const AttentionKind> shard(const Shard& shard) const = 0;
  // What that rank holds of an axis of `size` that its weights mark as kHeads or kKeyHeads.
  virtual Range held(ShardAxis /*axis*/, int size, const Shard& shard) const {
    return shard.of_count(heads()).times(size / heads());
  }

  // For the speed limit: one for each form in which it could run the workload.
  virtual std::vector<AttentionCost> costs(const Workload& workload) const = 0;
};

// The keys that a workload's tokens see, on average.
inline double mean_keys(const Workload& workload) { return workload.depth + workload.tokens / 2.0; }

}  // namespace abyssal
