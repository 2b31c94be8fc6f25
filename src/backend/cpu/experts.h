#pragma once

#include <vector>

#include "backend/backend.h"
#include "backend/cpu/inputs.h"
#include "backend/cpu/tiling.h"

namespace abyssal::cpu {

// Runs a mixture of MLPs in two parallel passes. A dense MLP is a mixture of one shared expert.
class Experts {
 public:
  Experts(const Workers& workers, Inputs& inputs) : workers_(workers), inputs_(inputs) {}

  static int64_t scratch_bytes(const Limits& limits);
  static int64_t worker_floats() { return 2L * kTileFloats; }
  void reserve(const Limits& limits);

  // Gate, up, SiLU and the rounding for the down product, for all experts from one task list.
  void activate(const ExpertWork& work);
  // The down products. A task owns some output columns and adds the experts up in order, so there
  // is no buffer of per-expert outputs and no dependence on who ran what.
  void combine(Tensor out);

 private:
  struct Member {
    int row;
    float weight;
  };

  // One expert with the rows that chose it.
  struct ExpertTask {
    const Mlp* mlp;
    std::span<const Member> members;  // By row.
    std::byte* hidden;                // A row for each member, in the form that `down` takes.
    int64_t hidden_stride;
    Tiling tiling;
    int first_task;
  };

  void group_by_expert(const ExpertWork& work);
  void add_task(const Mlp& mlp, int first_member, int end_member);
  void activate_tile(const ExpertTask& expert, const Tile& tile, int worker) const;
  void combine_tile(const ExpertTask& expert, const Tile& tile, Tensor out, int worker) const;

  const Workers& workers_;
  Inputs& inputs_;
  Mapping hidden_;
  std::vector<Member> members_;
  std::vector<int> cursors_;  // For the counting sort.
  std::vector<ExpertTask> experts_;
};

}  // namespace abyssal::cpu
