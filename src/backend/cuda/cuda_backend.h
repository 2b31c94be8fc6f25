#pragma once

#include <map>
#include <optional>

#include "backend/cuda/device_batch.h"
#include "backend/cuda/kernels/attention.h"
#include "backend/cuda/offload/offload.h"

namespace abyssal::cuda {

// Every operation is enqueued on one stream, and only those that return something wait for it.
class CudaBackend : public Backend {
 public:
  CudaBackend(int ordinal, bool graphs);

  std::optional<int64_t> own_memory() const override;
  std::unique_ptr<Buffer> allocate(int64_t bytes) override;
  void upload(std::span<const std::byte> host, void* device) override;
  void download(const void* device, std::span<std::byte> host) override;
  std::unique_ptr<Matrix> load(const PackedMatrix& matrix) override;
  std::unique_ptr<Matrix> load_for_cpu(const PackedMatrix& matrix) override;
  std::unique_ptr<Buffer> list_experts(std::span<const Mlp> experts) override;
  std::unique_ptr<KvCache> make_cache(const RecordSpec& spec, int pages) override;
  int64_t record_bytes(const RecordSpec& spec) const override;
  int64_t scratch_bytes(const Limits& limits) const override;
  void reserve(const Limits& limits) override;
  void offload_to(std::unique_ptr<Backend> host, const OffloadPlan& plan) override;
  void finish_loading() override;
  ExpertShares expert_shares() const override;
  std::unique_ptr<Communicator> connect(ProcessGroup& group) override;

  void prepare(const Batch& batch) override;
  void start_step(int rows) override;
  int pad() override { return uses_graphs_ ? batch_.pad() : 0; }
  void run_graph(int key, const std::function<void()>& pass) override;
  void allow_graphs(bool allowed) override { graphs_allowed_ = allowed; }
  void synchronize() override { stream_.synchronize(); }

  void embed(const Matrix& table, IndexTensor tokens, Tensor out) override;
  void gather_rows(Tensor x, IndexTensor rows, Tensor out) override;
  void add(Tensor x, float factor, Tensor sum) override;
  void silu_multiply(Tensor gate, Tensor up, float limit) override;
  void rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) override;
  void layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) override;
  void hadamard(Tensor x) override;
  void rope(Tensor x, Tensor angles, RopeLayout layout) override;
  void linear(Tensor x, const Matrix& weight, Tensor out) override;
  void route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) override;
  void write_cache(KvCache& cache, Tensor first, Tensor second) override;
  void attend(const KvCache& cache, SegmentRange range, const Queries& queries,
              Tensor out) override;
  void attend_expanded(const KvCache& cache, SegmentRange range, const Queries& queries,
                       const Matrix& key_up, const Matrix& value_up, Tensor out) override;
  void write_index_keys(KvCache& cache, Tensor keys) override;
  void select_in_levels(const KvCache& cache, SegmentRange range, Tensor queries,
                        Tensor head_weights, const Candidates& candidates,
                        IndexTensor out) override;
  void compress(KvCache& cache, Tensor inputs, Tensor bias, Tensor out) override;
  void attend_windowed(const KvCache& window, const KvCache* entries, SegmentRange range,
                       const Queries& queries, Tensor out) override;
  void weigh_streams(Tensor streams, const StreamWeights& weights, const StreamSpec& spec,
                     Tensor mix) override;
  void read_streams(Tensor streams, Tensor mix, Tensor out) override;
  void write_streams(Tensor branch, Tensor mix, Tensor streams) override;
  void recall(Tensor memory, Tensor weights, float epsilon, Tensor streams) override;
  void route_by_token(Tensor logits, IndexTensor table, IndexTensor tokens, const RouterSpec& spec,
                      const Routing& out) override;
  void add_and_norm(const Norm& norm) override;
  void norm_and_linear(const Norm& norm, const Matrix& weight, Tensor out) override;
  void rotate_and_cache(KvCache& cache, const Projected& heads) override;
  void mlp(Tensor x, const Mlp& weights, Tensor out) override;
  void begin_experts(const ExpertWork& work) override;
  void finish_experts(const ExpertWork& work, Tensor out) override;
  void sample(Tensor logits, std::span<const SamplingParams> draws,
              std::span<Token> tokens) override;

 private:
  Memory place_weights(int64_t bytes);
  Memory grid_of(WeightFormat format);
  Scratch scratch() const { return {scratch_.get(), scratch_bytes(limits_)}; }
  Workbench bench() const {
    return {stream_, scratch(), reinterpret_cast<uint32_t*>(arrivals_.get())};
  }
  Product product_of(Tensor x, const Matrix& weight, Tensor out) const;
  Attention attention_of(const KvCache& cache, SegmentRange range, const Queries& queries,
                         Tensor out);

  Card card_;
  Stream stream_{card_};
  Uploader uploader_{stream_};
  bool uses_graphs_;
  bool graphs_allowed_ = true;
  bool capture_failed_ = false;
  ProcessGroup* group_ = nullptr;
  Communicator* communicator_ = nullptr;
  Limits limits_;
  Memory scratch_;
  Memory arrivals_;
  PlanCache plans_;
  Memory slab_;  // Weights are being packed into it, from its end.
  int64_t slab_left_ = 0;
  std::map<const uint32_t*, Memory> grids_;  // By the host's copy.
  DeviceBatch batch_{card_, uploader_};
  std::optional<ActivatedExperts> activated_;
  std::optional<Offload> offload_;
  // By the caller's key, the padded rows and the widest segment.
  std::map<std::tuple<int, int, int>, std::function<void()>> graphs_;
};

}  // namespace abyssal::cuda
