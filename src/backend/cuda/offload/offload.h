#pragma once

#include <deque>
#include <mutex>

#include "backend/cuda/offload/hot_experts.h"
#include "backend/cuda/offload/streamer.h"

namespace abyssal::cuda {

// Routed experts that stay in RAM. Each choice is run in one of three places, all at once:
//
//   hot       on the device, which keeps a copy of the expert
//   streamed  on the device, to which a prompt's busy experts are sent
//   the rest  on the CPU, which a side stream calls
//
// Unless it streams, the caller never waits, so all of it can be part of a graph.
class Offload {
 public:
  Offload(const Stream& main, Uploader& uploader, std::unique_ptr<Backend> host,
          const OffloadPlan& plan);

  // As in Device.
  std::unique_ptr<Matrix> load(const PackedMatrix& matrix) { return host_->load(matrix); }
  void reserve(const Limits& limits);
  // `like` is as in DeviceExperts.
  std::unique_ptr<Buffer> list(std::span<const Mlp> experts, const MlpWeights& like);
  void finish_loading(const Workbench& bench);
  void start_step(int rows);
  ExpertShares shares() const;

  // Whether run() would wait for the device, in a pass that is not padded.
  static bool may_stream(const ExpertWork& work) {
    return work.x.rows >= layer_of(work).stream_rows;
  }
  // The tensors of `work` must be contiguous.
  void run(const Workbench& bench, const ExpertWork& work, bool is_padded, Tensor out);

 private:
  // What the driver's thread is handed.
  struct Task {
    Offload& offload;
    ExpertWork in_ram;
    std::vector<int> streamed = {};

    static void run(void* erased);
  };

  static const OffloadedLayer& layer_of(const ExpertWork& work) {
    return static_cast<const OffloadedLayer&>(*work.directory);
  }
  bool is_hot(const OffloadedLayer& layer, int expert) const {
    return hot_ && hot_->has(layer, expert);
  }

  void prepare_streaming(const Workbench& bench);
  ExpertWork in_ram(ExpertWork work) const;
  std::vector<int> choose(const ExpertWork& in_ram) const;
  void leave_to_device(const ExpertWork& in_ram, std::span<const int> streamed);
  void run_hot_and_shared(const Workbench& bench, const ExpertWork& work, Tensor out) const;

  const Stream& main_;
  Uploader& uploader_;
  Stream side_;
  std::unique_ptr<Backend> host_;
  OffloadPlan plan_;
  Limits limits_;
  std::vector<OffloadedLayer*> layers_;
  std::optional<Link> link_;
  std::optional<Streamer> streamer_;
  std::optional<HotExperts> hot_;

  Memory x_;  // These four are pinned.
  Memory experts_;
  Memory weights_;
  Memory out_;
  std::map<std::pair<const Buffer*, int>, Task> replayed_;  // By layer and rows. Graphs keep them.
  std::deque<Task> passing_;                                // Until the next step.

  mutable std::mutex mutex_;
  ExpertShares shares_;
};

}  // namespace abyssal::cuda
