#pragma once

#include <span>
#include <vector>

#include "backend/cpu/softmax.h"
#include "backend/cpu/workers.h"
#include "backend/host/host_cache.h"

namespace abyssal::cpu {

// Whether heads of these widths are attended to in 16-bit integers, where the kernels can. That
// rounds a little, so a float32 cache never is.
bool suits_integers(CacheFormat format, std::initializer_list<int> widths);
bool suits_integers(const RecordSpec& spec);

// Shares attention out over threads, and feeds the kernel one page of records at a time.
class Attention {
 public:
  // A row's keys are those of its window, and then those of `cache`. One of the two may be null.
  struct Call {
    const HostCache* cache;
    const HostCache* window;
    const Queries& queries;
    Tensor out;

    const HostCache& either() const { return window != nullptr ? *window : *cache; }
    int heads_per_group() const { return out.heads / either().spec().groups; }
    bool sparse() const { return queries.selection.width > 0; }
    // Otherwise each row has keys of its own, and sees them all.
    bool is_causal_prefix() const { return !sparse() && window == nullptr; }

    int tokens_seen(const QuerySet& set) const {
      return either().spec().bidirectional ? set.segment->length() : set.visible();
    }

    // Of a row that has so many tokens up to its own.
    int window_keys(int tokens) const {
      return window != nullptr ? std::min(tokens, window->spec().window) : 0;
    }
    int keys(int tokens) const {
      const int visible = cache != nullptr ? cache->spec().records_in(tokens) : 0;
      return window_keys(tokens) +
             (sparse() ? std::min(visible, queries.selection.width) : visible);
    }
  };

  explicit Attention(const Workers& workers) : workers_(workers) {}

  int64_t scratch_bytes(const Limits& limits) const;
  static int64_t worker_floats(const Limits& limits);
  void reserve(const Limits& limits);

  void attend(const Call& call, std::span<const Segment> segments);
  void attend_expanded(const HostCache& cache, const Segment& segment, const Queries& queries,
                       const PackedMatrix& key_up, const PackedMatrix& value_up, Tensor out) const;

 private:
  // Queries of one decode step. Their keys are split, and each split leaves a state of its own. A
  // task takes some splits in a row.
  struct DecodeUnit {
    QuerySet set;
    float* states;
    int64_t state_stride;
    int splits;
    int first_task = 0;
    int tasks = 0;
  };

  // The keys [begin, end) of those that a set attends to. Every `split` of them have a state.
  struct KeyRange {
    int begin;
    int end;
    int split;
    float* states;
    int64_t state_stride = 0;
  };

  int64_t decode_floats(const Limits& limits) const;
  const IntegerKernels* integers_for(const Call& call) const;

  void attend_prompt(const Call& call, const Segment& segment) const;
  void attend_decode(const Call& call, std::span<const Segment> segments);
  void run_units(const Call& call);
  void scan(const Call& call, const QuerySet& set, const KeyRange& keys, float* scratch) const;

  const Workers& workers_;
  int64_t decode_floats_ = 0;
  Mapping states_;
  std::vector<DecodeUnit> units_;
};

}  // namespace abyssal::cpu
