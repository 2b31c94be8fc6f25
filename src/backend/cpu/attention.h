#pragma once

#include <span>
#include <vector>

#include "backend/cpu/softmax.h"
#include "backend/cpu/workers.h"
#include "backend/host/host_cache.h"

namespace abyssal::cpu {

// Shares attention out over threads, and feeds the kernel one page of records at a time.
class Attention {
 public:
  explicit Attention(const Workers& workers) : workers_(workers) {}

  int64_t scratch_bytes(const Limits& limits) const;
  static int64_t worker_floats(const Limits& limits);
  void reserve(const Limits& limits);

  void attend(const HostCache& cache, std::span<const Segment> segments, const Queries& queries,
              Tensor out);
  void attend_expanded(const HostCache& cache, const Segment& segment, const Queries& queries,
                       const PackedMatrix& key_up, const PackedMatrix& value_up, Tensor out) const;

 private:
  struct Call {
    const HostCache& cache;
    const Queries& queries;
    Tensor out;

    int heads_per_group() const { return out.heads / cache.spec().groups; }
    bool sparse() const { return queries.selection.width > 0; }
    // How many keys a row attends to, of the `visible` up to its own.
    int keys(int visible) const {
      return sparse() ? std::min(visible, queries.selection.width) : visible;
    }
  };

  // Heads of one decode row. Its keys are split over tasks, each with a slot for its partial
  // result.
  struct DecodeUnit {
    QuerySet set;
    int first_slot;
    int slots;
  };

  int slots_for(const Limits& limits) const;
  float* slot(int index) const { return slot_memory_.as<float>() + index * slot_floats_; }

  void attend_prompt(const Call& call, const Segment& segment) const;
  void attend_decode(const Call& call, std::span<const Segment> segments);
  void run_units(const Call& call);
  void scan(const Call& call, const QuerySet& set, RunningSoftmax& softmax, int begin, int end,
            float* scratch) const;

  const Workers& workers_;
  int slots_ = 0;
  int64_t slot_floats_ = 0;
  Mapping slot_memory_;
  std::vector<DecodeUnit> units_;
};

}  // namespace abyssal::cpu
