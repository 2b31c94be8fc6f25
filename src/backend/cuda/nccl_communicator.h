#pragma once

#include "backend/cuda/nccl.h"
#include "backend/cuda/runtime.h"
#include "parallel/process_group.h"

namespace abyssal::cuda {

// Collectives on the back end's stream, which become part of its graphs.
class NcclCommunicator final : public Communicator {
 public:
  // NCCL can't be closed while graphs hold its work, so `drop_graphs` is called first.
  NcclCommunicator(ProcessGroup& group, const Stream& stream, std::function<void()> drop_graphs);
  NcclCommunicator(NcclCommunicator&&) = delete;
  ~NcclCommunicator() override { close(); }

  void all_reduce(Tensor x) override;
  void gather(Tensor x, std::span<const int> cuts) override;
  void finish() override;

 private:
  void check(int status) const;
  void warm_up();
  void close();
  bool has_advanced() const;

  const Nccl& nccl_ = load_nccl();
  ProcessGroup& group_;
  const Stream& stream_;
  std::function<void()> drop_graphs_;
  Nccl::Comm comm_ = nullptr;
  // The stream shows its progress by copying the first over the second, which the host then sets.
  Memory zero_;
  Memory mark_;
  unsigned sums_ = 0;
};

}  // namespace abyssal::cuda
