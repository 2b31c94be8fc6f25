#pragma once

#include <map>

#include "backend/backend.h"
#include "backend/cuda/runtime.h"

namespace abyssal::cuda {

// Routed experts that stay in RAM. A side stream copies the rows out, has a CPU back end work on
// them and copies the result back, while the main stream goes on. The caller never waits, so all of
// it can be part of a graph.
class OffloadedExperts final : public ExpertRunner {
 public:
  OffloadedExperts(const Stream& main, std::unique_ptr<Backend> host)
      : main_(main), side_(main.device()), host_(std::move(host)) {}

  std::unique_ptr<Matrix> load(const PackedMatrix& matrix) override { return host_->load(matrix); }
  void reserve(const Limits& limits) override;
  // The tensors of `work`, and `out`, must be contiguous.
  void begin_experts(const ExpertWork& work) override;
  void finish_experts(const ExpertWork& work, Tensor out) override;

 private:
  // What the driver's thread is handed. Graphs keep its address.
  struct HostCallback {
    Backend& host;
    ExpertWork work;
    Tensor out;

    static void run(void* erased);
  };

  const Stream& main_;
  Stream side_;
  std::unique_ptr<Backend> host_;
  std::map<std::pair<const Mlp*, int>, HostCallback> callbacks_;  // By layer and rows.
  Memory x_;
  Memory experts_;
  Memory weights_;
  Memory out_;
};

}  // namespace abyssal::cuda
