// The seam between the model and the hardware has two sides: device.h and operations.h.
#pragma once

#include "backend/device.h"

namespace abyssal {

// Both sides in one object, which is what each kind of hardware implements.
class Backend : public Device, public Operations {
 public:
  const Capabilities& capabilities() const final { return capabilities_; }
  Operations& operations() final { return *this; }

  // These are made of the plain operations, or computed on the host, and are the tests' reference.
  // They are slow: they allocate and read back.
  void mlp(Tensor x, const Mlp& weights, Tensor out) override;
  void begin_experts(const ExpertWork& /*work*/) override {}
  void finish_experts(const ExpertWork& work, Tensor out) override;
  void guess_experts(const ExpertWork& /*work*/) override {}
  void sample(Tensor logits, std::span<const SamplingParams> draws,
              std::span<Token> tokens) override;

  // What a back end doesn't declare, it need not implement.
  void offload_to(std::unique_ptr<Backend>, const OffloadPlan&) override { lack("offload_to"); }
  void linear_in_part(Tensor, const Matrix&, std::span<const int32_t>, Tensor) override {
    lack("linear_in_part");
  }
  void layer_norm(Tensor, Tensor, Tensor, float) override { lack("layer_norm"); }
  void hadamard(Tensor) override { lack("hadamard"); }
  void attend_expanded(const KvCache&, SegmentRange, const Queries&, const Matrix&, const Matrix&,
                       Tensor) override {
    lack("attend_expanded");
  }
  void write_index_keys(KvCache&, Tensor) override { lack("write_index_keys"); }
  void select(const KvCache& cache, SegmentRange range, Tensor queries, Tensor head_weights,
              IndexTensor out) override {
    select_in_levels(cache, range, queries, head_weights, {}, out);
  }
  void select_in_levels(const KvCache&, SegmentRange, Tensor, Tensor, const Candidates&,
                        IndexTensor) override {
    lack("select_in_levels");
  }
  void compress(KvCache&, Tensor, Tensor, Tensor) override { lack("compress"); }
  void attend_windowed(const KvCache&, const KvCache*, SegmentRange, const Queries&,
                       Tensor) override {
    lack("attend_windowed");
  }
  void weigh_streams(Tensor, const StreamWeights&, const StreamSpec&, Tensor) override {
    lack("weigh_streams");
  }
  void read_streams(Tensor, Tensor, Tensor) override { lack("read_streams"); }
  void write_streams(Tensor, Tensor, Tensor) override { lack("write_streams"); }
  void recall(Tensor, Tensor, float, Tensor) override { lack("recall"); }
  void route_by_token(Tensor, IndexTensor, IndexTensor, const RouterSpec&,
                      const Routing&) override {
    lack("route_by_token");
  }

 protected:
  void declare(Capabilities capabilities) { capabilities_ = std::move(capabilities); }

 private:
  [[noreturn]] void lack(const char* operation) const;

  Capabilities capabilities_{};
};

}  // namespace abyssal
