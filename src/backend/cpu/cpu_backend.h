#pragma once

#include "backend/cpu/attention.h"
#include "backend/cpu/experts.h"
#include "backend/cpu/indexer.h"
#include "backend/cpu/stream_mixer.h"
#include "backend/host/host_backend.h"

namespace abyssal::cpu {

// Threads and tiling, over the kernels of one instruction set.
class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const KernelTable& kernels, int threads)
      : HostBackend(kernels.name, {.products = kernels.rounds_to_bf16()}, threads),
        workers_(kernels, pool()) {}

  int64_t scratch_bytes(const Limits& limits) const override;
  void reserve(const Limits& limits) override;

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
  void mlp(Tensor x, const Mlp& weights, Tensor out) override;
  void begin_experts(const ExpertWork& work) override;
  void finish_experts(const ExpertWork& work, Tensor out) override;

 private:
  // Of the staged inputs.
  void multiply_tile(const PackedMatrix& matrix, int head, const Tile& tile, Tensor out,
                     int worker) const;

  void pool_inputs(std::span<const PooledInput> inputs, std::span<float> out) const override;

  Workers workers_;
  Inputs inputs_;
  Experts experts_{workers_, inputs_};
  Attention attention_{workers_};
  Indexer indexer_{workers_, inputs_};
  StreamMixer mixer_{workers_};
};

}  // namespace abyssal::cpu
