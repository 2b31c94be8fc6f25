#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/host/expert_stream.h"
#include "backend/host/host_index_cache.h"
#include "backend/host/host_matrix.h"
#include "backend/host/pooling.h"
#include "core/thread_pool.h"

namespace abyssal {

// What the reference and the vector back ends share: memory, the cache's layout, and the operations
// that are too light to need a kernel.
class HostBackend : public Backend {
 public:
  HostBackend(std::string name, const Rounding& rounding, int threads);

  std::unique_ptr<Buffer> allocate(int64_t bytes) override;
  void upload(std::span<const std::byte> host, void* device) override;
  void download(const void* device, std::span<std::byte> host) override;
  std::unique_ptr<Matrix> load(const PackedMatrix& matrix) override;
  std::unique_ptr<KvCache> make_cache(const RecordSpec& spec, int pages) override;
  int64_t record_bytes(const RecordSpec& spec) const override;
  int64_t scratch_bytes(const Limits& limits) const override;
  void reserve(const Limits& limits) override;
  std::unique_ptr<Communicator> connect(ProcessGroup& group) override;
  void prepare(const Batch& batch) override { batch_ = &batch; }

  void embed(const Matrix& table, IndexTensor tokens, Tensor out) override;
  void gather_rows(Tensor x, IndexTensor rows, Tensor out) override;
  void layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) override;
  void hadamard(Tensor x) override;
  void rope(Tensor x, Tensor angles, RopeLayout layout) override;
  void route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) override;
  void write_cache(KvCache& cache, Tensor first, Tensor second) override;
  void finish_experts(const ExpertWork& work, Tensor out) override;
  void guess_experts(const ExpertWork& work) override { stream_.guess(work); }
  void write_index_keys(KvCache& cache, Tensor keys) override;
  void compress(KvCache& cache, Tensor inputs, Tensor bias, Tensor out) override;
  void recall(Tensor memory, Tensor weights, float epsilon, Tensor streams) override;
  void route_by_token(Tensor logits, IndexTensor table, IndexTensor tokens, const RouterSpec& spec,
                      const Routing& out) override;

  // The scores by which select() ranks, of every row for all keys of the run. `out` is as wide as
  // the run rounded up to 64, and its last columns may get anything.
  virtual void score_keys(const KeyRun& run, Tensor queries, Tensor head_weights, Tensor out) = 0;

  ThreadPool& pool() { return pool_; }

 protected:
  // The arithmetic of compress(), for one record.
  virtual void pool_inputs(std::span<const PooledInput> inputs, std::span<float> out) const = 0;

  std::span<const Segment> segments(SegmentRange range) const {
    return std::span(batch_->segments).subspan(range.first, range.count);
  }

 private:
  float* scratch(int worker) { return scratch_.data() + worker * (scratch_.size() / pool_.size()); }

  ThreadPool pool_;
  ExpertStream stream_{*this, pool_};
  const Batch* batch_ = nullptr;
  std::vector<float> scratch_;  // For each worker: one record, or one row's routing keys.
};

}  // namespace abyssal
