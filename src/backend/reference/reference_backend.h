#pragma once

#include "backend/host/host_backend.h"

namespace abyssal {

// Every operation in its plainest form, summed in double. It defines what the others must compute,
// and runs models, slowly, on a CPU that has no kernel table.
class ReferenceBackend final : public HostBackend {
 public:
  explicit ReferenceBackend(int threads, Rounding rounding = {})
      : HostBackend("scalar", rounding, threads) {}

  void silu_multiply(Tensor gate, Tensor up, float limit) override;
  void rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) override;
  void add(Tensor x, float factor, Tensor sum) override;
  void linear(Tensor x, const Matrix& weight, Tensor out) override;
  void linear_in_part(Tensor x, const Matrix& weight, std::span<const int32_t> panels,
                      Tensor out) override;
  void attend(const KvCache& cache, SegmentRange range, const Queries& queries,
              Tensor out) override;
  void attend_expanded(const KvCache& cache, SegmentRange range, const Queries& queries,
                       const Matrix& key_up, const Matrix& value_up, Tensor out) override;
  void select_in_levels(const KvCache& cache, SegmentRange range, Tensor queries,
                        Tensor head_weights, const Candidates& candidates,
                        IndexTensor out) override;
  void score_keys(const KeyRun& run, Tensor queries, Tensor head_weights, Tensor out) override;
  void attend_windowed(const KvCache& window, const KvCache* entries, SegmentRange range,
                       const Queries& queries, Tensor out) override;
  void weigh_streams(Tensor streams, const StreamWeights& weights, const StreamSpec& spec,
                     Tensor mix) override;
  void read_streams(Tensor streams, Tensor mix, Tensor out) override;
  void write_streams(Tensor branch, Tensor mix, Tensor streams) override;

 private:
  void pool_inputs(std::span<const PooledInput> inputs, std::span<float> out) const override;
  // The 16-bit type that attention rounds to with such a cache, or else float32.
  CacheFormat operand_format(const RecordSpec& spec) const;
};

}  // namespace abyssal
