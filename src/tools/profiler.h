#pragma once

#include <map>

#include "abyssal/benchmark.h"
#include "backend/backend.h"

namespace abyssal {

// The arithmetic ceiling of a product with such weights.
double product_peak(WeightFormat format, const Ceilings& ceilings);

// Passes every call on. Between start() and stop() it also times each, and counts the least that
// the call had to read and to multiply.
class Profiler final : public Backend {
 public:
  explicit Profiler(std::unique_ptr<Backend> inner) : inner_(std::move(inner)) {}

  void start(const Ceilings& ceilings) { ceilings_ = ceilings; }
  // The slowest first.
  std::vector<OperationProfile> stop();

  std::string name() const override { return inner_->name(); }
  std::optional<int64_t> own_memory() const override { return inner_->own_memory(); }
  std::unique_ptr<Buffer> allocate(int64_t bytes) override { return inner_->allocate(bytes); }
  void upload(std::span<const std::byte> host, void* device) override {
    inner_->upload(host, device);
  }
  void download(const void* device, std::span<std::byte> host) override {
    inner_->download(device, host);
  }
  std::unique_ptr<Matrix> load(const PackedMatrix& matrix) override { return inner_->load(matrix); }
  std::unique_ptr<Matrix> load_precise(const PackedMatrix& matrix) override {
    return inner_->load_precise(matrix);
  }
  bool can_multiply(WeightFormat format) const override { return inner_->can_multiply(format); }
  bool can_offload() const override { return inner_->can_offload(); }
  std::unique_ptr<Buffer> list_experts(std::span<const Mlp> experts) override {
    return inner_->list_experts(experts);
  }
  std::unique_ptr<Cache> make_cache(const CacheSpec& spec, int pages) override;
  int64_t cache_bytes_per_token(const CacheSpec& spec) const override {
    return inner_->cache_bytes_per_token(spec);
  }
  int64_t scratch_bytes(const Limits& limits) const override {
    return inner_->scratch_bytes(limits);
  }
  void reserve(const Limits& limits) override { inner_->reserve(limits); }
  std::unique_ptr<ExpertRunner> offload_to(std::unique_ptr<Backend> host) override {
    return inner_->offload_to(std::move(host));
  }
  std::unique_ptr<Communicator> connect(Job& job) override;
  void prepare(const Batch& batch) override;
  int pad() override { return ceilings_ ? 0 : inner_->pad(); }
  void replay(int key, const std::function<void()>& pass) override { inner_->replay(key, pass); }
  StaticShapes static_shapes() const override { return inner_->static_shapes(); }
  void set_warming(bool on) override { inner_->set_warming(on); }
  void synchronize() override { inner_->synchronize(); }

  void embed(const Matrix& table, IndexTensor tokens, Tensor out) override;
  void gather_rows(Tensor x, IndexTensor rows, Tensor out) override;
  void add(Tensor x, float factor, Tensor sum) override;
  void silu_multiply(Tensor gate, Tensor up) override;
  void rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) override;
  void layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) override;
  void hadamard(Tensor x) override;
  void rope(Tensor x, Tensor angles, RopeLayout layout) override;
  void linear(Tensor x, const Matrix& weight, Tensor out) override;
  void route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) override;
  void write_cache(Cache& cache, Tensor first, Tensor second) override;
  void attend(const Cache& cache, SegmentRange range, const Queries& queries, Tensor out) override;
  void attend_expanded(const Cache& cache, SegmentRange range, const Queries& queries,
                       const Matrix& key_up, const Matrix& value_up, Tensor out) override;
  void write_index_keys(Cache& cache, Tensor keys) override;
  void select(const Cache& cache, SegmentRange range, Tensor queries, Tensor head_weights,
              IndexTensor out) override;
  void mlp(Tensor x, const Mlp& weights, Tensor out) override;
  void begin_experts(const ExpertWork& work) override;
  void finish_experts(const ExpertWork& work, Tensor out) override;

 private:
  struct Work;
  class TimedCommunicator;

  template <typename Call, typename Count>
  void measure(const Call& call, const Count& count);
  template <typename Call>
  void measure_rows(const char* name, Tensor rows, const Call& call);
  Work keys_read(std::string name, const Cache& cache, SegmentRange range, int most_keys) const;
  template <typename Product>
  Work experts_read(const char* name, const ExpertWork& work, const Product& product);

  std::unique_ptr<Backend> inner_;
  std::map<const Cache*, CacheSpec> specs_;
  const Batch* batch_ = nullptr;
  std::optional<Ceilings> ceilings_;
  std::map<std::string, OperationProfile> profiles_;
};

}  // namespace abyssal
