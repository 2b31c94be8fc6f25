#pragma once

#include "backend/cuda/offload/layer.h"

namespace abyssal::cuda {

// Runs experts on the device as they pass through two buffers. The link fills one with a wave of
// them, while the products read the wave before from the other.
//
// An expert's rows are gathered from the whole batch, so it is copied once however long that is.
// They go through the ordinary grouped products in rounds, each of which fits a chunk's scratch.
class Streamer {
 public:
  Streamer(Link& link, Uploader& uploader, const Limits& limits, int64_t buffer_bytes);

  int wave_size(const OffloadedLayer& layer) const {
    return static_cast<int>(buffer_bytes_ / layer.expert_bytes);
  }
  std::byte* place_of(const OffloadedLayer& layer, int turn) const;

  // Takes these experts' choices from routing in RAM, which is then no longer needed.
  void plan(const OffloadedLayer& layer, const ExpertWork& in_ram, std::span<const int> experts);
  // Adds their weighted terms to `out`.
  void run(Workbench bench, const OffloadedLayer& layer, Tensor x, Tensor out);

 private:
  struct Member {
    int32_t row;
    int32_t turn;  // Its expert's index in `experts_`.
    float weight;
  };
  struct Round {
    int first_member;
    int members;
    int first_turn;
    int turns;
  };

  void run_round(Workbench bench, const OffloadedLayer& layer, const Round& round, Tensor x,
                 Tensor out) const;

  Link& link_;
  Uploader& uploader_;  // Of the main stream.
  int round_rows_;
  int64_t buffer_bytes_;
  Memory buffers_;
  Memory device_members_;
  Memory directory_;          // By turn.
  std::array<Mark, 2> read_;  // When each buffer may be filled again.

  std::vector<int> experts_;
  std::vector<Member> members_;  // By round, and then by row.
  std::vector<Round> rounds_;
};

}  // namespace abyssal::cuda
