#pragma once

#include <vector>

#include "backend/operations.h"
#include "core/memory.h"
#include "core/thread_pool.h"

namespace abyssal {

// Runs routed experts that come from a disk, as they arrive.
//
// Each row that an expert has is copied to a row of its own, which the ordinary operations turn
// into that expert's weighted term. The terms are then added up in the order of the experts, so no
// bit depends on which were in RAM. A long batch takes several rounds of that, and reads run ahead
// into the next.
class ExpertStream {
 public:
  ExpertStream(Operations& ops, ThreadPool& pool) : ops_(ops), pool_(pool) {}

  static int64_t scratch_bytes(const Limits& limits);
  void reserve(const Limits& limits);

  void guess(const ExpertWork& work);
  void run(const ExpertWork& work, Tensor out);

 private:
  // An expert with the rows that chose it, or with as many of them as a round holds.
  struct Task {
    int expert;
    int first_member;
    int members;
    bool is_last;         // Of that expert.
    int first_term = -1;  // Once it has run.
  };

  void make_tasks(const ExpertWork& work);
  void hold_more(ExpertSource& source);
  bool is_ready(const ExpertWork& work, const Task& task);
  bool run_from_ram(const ExpertWork& work, Tensor out);
  void start_sums(const ExpertWork& work, Tensor out);
  void make_terms(const ExpertWork& work, std::span<Task> round);
  void add_terms(std::span<const Task> round, Tensor out) const;

  Operations& ops_;
  ThreadPool& pool_;
  int round_rows_ = 0;
  std::vector<Mlp> in_ram_;  // By expert. Those that are ready point at their weights.

  std::vector<int> choices_;  // By expert: how many rows.
  std::vector<int> cursors_;
  std::vector<int32_t> member_rows_;  // These two are by expert, and then by row.
  std::vector<float> member_weights_;
  std::vector<Task> tasks_;
  size_t held_ = 0;  // The experts of so many tasks are, or have been.

  std::vector<float> likelihoods_;
  std::vector<int> guesses_;

  Mapping inputs_;  // These have a round's rows.
  Mapping terms_;
  std::vector<int32_t> input_rows_;
  std::vector<int32_t> input_experts_;
  std::vector<float> input_weights_;
};

}  // namespace abyssal
