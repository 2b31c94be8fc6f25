#include "backend/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/cpu/tiling.h"

namespace abyssal::cpu {
namespace {

// The most queries that share one widening or expansion of the keys.
constexpr int kDecodeQueries = 32;
constexpr int kPromptQueries = 128;
constexpr int kExpandedQueries = 512;
constexpr int kRecordsAhead = 3;
constexpr int kMergedColumns = 16;  // The fewest in a task: a cache line of each result.

static_assert(kTileKeys <= kTileInputs);

// Room for a kernel's overrun, and an odd number of cache lines so that rows spread over the sets.
int64_t row_stride(int width) { return ((ceil_div(width, 16) + 1) | 1) * int64_t{16}; }

// What a product may write for `rows` outputs.
int product_width(int rows) { return round_up(rows, kPanelGroup * kPanelRows); }

// A function of the row's own position alone, so that its result is the same in any batch and with
// any number of threads. The square root balances work for more threads against a longer merge.
int keys_per_split(int visible) {
  return kTileKeys * static_cast<int>(std::ceil(std::sqrt(ceil_div(visible, kTileKeys)) / 2));
}

int splits_of(int visible) { return ceil_div(visible, keys_per_split(visible)); }

// Takes pieces from the front of a worker's scratch, each aligned to 64 bytes.
float* carve(float*& scratch, int64_t floats) {
  return std::exchange(scratch, scratch + round_up(floats, 16));
}

// Turns one head's latent records into keys [key_up latent | rotary key] and values.
class Expander {
 public:
  static int64_t floats(int record_width, int expanded_width) {
    const int padded = expanded_width + 2 * kPanelGroup * kPanelRows;
    return kTileKeys * (2 * row_stride(2 * record_width) + row_stride(padded));
  }

  Expander(const Workers& workers, int worker, const HostCache& cache, const PackedMatrix& key_up,
           const PackedMatrix& value_up, float* scratch)
      : workers_(workers),
        worker_(worker),
        cache_(cache),
        key_up_(key_up),
        value_up_(value_up),
        value_offset_(product_width(key_up.layout.rows + cache.spec().second_width)),
        record_stride_(row_stride(cache.spec().width())),
        stride_(row_stride(value_offset_ + product_width(value_up.layout.rows))),
        records_(carve(scratch, kTileKeys * record_stride_)),
        expanded_(carve(scratch, kTileKeys * stride_)),
        blocks_(reinterpret_cast<QuantizedBlock*>(scratch)) {}

  KeyTile expand(const Segment& segment, int head, int first, int count) const {
    const CacheSpec& spec = cache_.spec();
    const bool quantize = is_integer(key_up_.layout.format) || is_integer(value_up_.layout.format);
    for (int i = 0; i < count; ++i) {
      workers_.floats().widen_record(cache_.layout(), cache_.record(segment, 0, first + i),
                                     record(i));
      if (quantize) workers_.integers().quantize(record(i), spec.first_width, blocks(i));
    }
    multiply(key_up_, head, count, expanded_);
    multiply(value_up_, head, count, expanded_ + value_offset_);
    const int key_rows = key_up_.layout.rows;
    for (int i = 0; i < count; ++i) {
      std::copy_n(record(i) + spec.first_width, spec.second_width,
                  expanded_ + i * stride_ + key_rows);
    }
    return {expanded_,
            expanded_ + value_offset_,
            stride_,
            key_rows + spec.second_width,
            value_up_.layout.rows,
            first,
            count};
  }

 private:
  float* record(int i) const { return records_ + i * record_stride_; }

  QuantizedBlock* blocks(int64_t i) const {
    return blocks_ + i * ceil_div(cache_.spec().first_width, kBlockColumns);
  }

  void multiply(const PackedMatrix& weights, int head, int count, float* out) const {
    const auto input = [&](int i) {
      return is_integer(weights.layout.format) ? static_cast<const void*>(blocks(i)) : record(i);
    };
    workers_.multiply(worker_, weights, head, {0, count, 0, weights.layout.panels_per_head()},
                      input, out, stride_);
  }

  const Workers& workers_;
  int worker_;
  const HostCache& cache_;
  const PackedMatrix& key_up_;
  const PackedMatrix& value_up_;
  int value_offset_;
  int64_t record_stride_;
  int64_t stride_;
  float* records_;
  float* expanded_;
  QuantizedBlock* blocks_;
};

}  // namespace

int Attention::slots_for(const Limits& limits) const {
  const int most_splits = 2 * static_cast<int>(std::sqrt(ceil_div(limits.context, kTileKeys))) + 3;
  return most_splits + kTasksPerThread * workers_.count();
}

int64_t Attention::scratch_bytes(const Limits& limits) const {
  return slots_for(limits) * RunningSoftmax::state_floats(kDecodeQueries, limits.record_width) * 4;
}

int64_t Attention::worker_floats(const Limits& limits) {
  const int64_t absorbed = 2 * RunningSoftmax::state_floats(kPromptQueries, limits.record_width) +
                           kTileKeys * row_stride(limits.record_width);
  if (limits.expanded_width == 0) return absorbed;
  return std::max(absorbed, RunningSoftmax::state_floats(kExpandedQueries, limits.expanded_width) +
                                Expander::floats(limits.record_width, limits.expanded_width));
}

void Attention::reserve(const Limits& limits) {
  slots_ = slots_for(limits);
  slot_floats_ = RunningSoftmax::state_floats(kDecodeQueries, limits.record_width);
  slot_memory_ = Mapping(scratch_bytes(limits));
  units_.reserve(slots_);
}

void Attention::attend(const HostCache& cache, std::span<const Segment> segments,
                       const Queries& queries, Tensor out) {
  const Call call{cache, queries, out};
  attend_decode(call, segments);
  for (const Segment& segment : segments) {
    if (segment.rows > kMaxDecodeRows) attend_prompt(call, segment);
  }
}

// Starts `softmax` and shows it the keys [begin, end) of those that the set attends to. Selected
// keys never outnumber the visible ones, so the causal mask lets them all through.
void Attention::scan(const Call& call, const QuerySet& set, RunningSoftmax& softmax, int begin,
                     int end, float* scratch) const {
  const CacheSpec& spec = call.cache.spec();
  const int group = set.first_head / call.heads_per_group();
  const int64_t stride = row_stride(spec.width());
  float* records = carve(scratch, kTileKeys * stride);
  const int32_t* selected = call.queries.selection.at(set.segment->first_row + set.first_index);
  const auto record = [&](int key) {
    return call.cache.record(*set.segment, group, call.sparse() ? selected[key] : key);
  };
  softmax.start(call.queries, scratch);
  for (int first = begin; first < end; first += kTileKeys) {
    const int count = std::min(kTileKeys, end - first);
    for (int i = 0; i < count; ++i) {
      // The processor can't guess the next page, still less the next selected record.
      const std::byte* upcoming = record(std::min(first + i + kRecordsAhead, end - 1));
      for (int at = 0; at < call.cache.layout().bytes; at += 64) __builtin_prefetch(upcoming + at);
      workers_.floats().widen_record(call.cache.layout(), record(first + i), records + i * stride);
    }
    softmax.attend({records, records + spec.value_offset(), stride, spec.key_width(),
                    spec.value_width(), first, count});
  }
}

void Attention::attend_prompt(const Call& call, const Segment& segment) const {
  const int head_shares = ceil_div(call.heads_per_group(), kPromptQueries);
  // Each sparse row has keys of its own.
  const int rows_per_task =
      call.sparse() ? 1 : kPromptQueries / ceil_div(call.heads_per_group(), head_shares);
  const int row_tasks = ceil_div(segment.rows, rows_per_task);
  const int head_tasks = call.cache.spec().groups * head_shares;
  workers_.pool().run(row_tasks * head_tasks, [&](int task, int worker) {
    const int first = (row_tasks - 1 - task / head_tasks) * rows_per_task;  // Late rows see most.
    const int group = task % head_tasks / head_shares;
    const Share heads(call.heads_per_group(), head_shares, task % head_shares);
    const QuerySet set{&segment, first, std::min(rows_per_task, segment.rows - first),
                       group * call.heads_per_group() + heads.begin, heads.size};
    float* scratch = workers_.scratch(worker);
    RunningSoftmax softmax(
        workers_.floats(), set, call.out.width,
        carve(scratch, RunningSoftmax::state_floats(set.size(), call.out.width)));
    scan(call, set, softmax, 0, call.keys(set.visible()), scratch);
    softmax.finish({1, 0, 0, call.out.width}, call.out, call.queries.statistics);
  });
}

void Attention::attend_decode(const Call& call, std::span<const Segment> segments) {
  const int groups = call.cache.spec().groups;
  const auto for_each_row = [&](const auto& body) {
    for (const Segment& segment : segments) {
      for (int i = 0; i < segment.rows && segment.rows <= kMaxDecodeRows; ++i) {
        body(segment, i, splits_of(call.keys(segment.cached + i + 1)));
      }
    }
  };

  // Heads stay together, sharing the widening of the keys, unless that would leave threads idle.
  int64_t key_tasks = 0;
  for_each_row([&](const Segment&, int, int splits) { key_tasks += int64_t{splits} * groups; });
  int heads = kDecodeQueries;
  while (heads > workers_.floats().lanes &&
         key_tasks * ceil_div(call.heads_per_group(), heads) < 2L * workers_.count()) {
    heads /= 2;
  }

  int used = 0;
  for_each_row([&](const Segment& segment, int index, int splits) {
    for (int head = 0, count = 0; head < call.out.heads; head += count) {
      count = std::min(heads, call.heads_per_group() - head % call.heads_per_group());
      if (used + splits > slots_) {
        run_units(call);
        used = 0;
      }
      units_.push_back({{&segment, index, 1, head, count}, used, splits});
      used += splits;
    }
  });
  run_units(call);
}

void Attention::run_units(const Call& call) {
  if (units_.empty()) return;
  workers_.pool().run(units_.back().first_slot + units_.back().slots, [&](int task, int worker) {
    const DecodeUnit& unit =
        *std::prev(std::ranges::upper_bound(units_, task, {}, &DecodeUnit::first_slot));
    const int keys = call.keys(unit.set.visible());
    const int step = keys_per_split(keys);
    const int begin = (task - unit.first_slot) * step;
    RunningSoftmax partial(workers_.floats(), unit.set, call.out.width, slot(task));
    scan(call, unit.set, partial, begin, std::min(begin + step, keys), workers_.scratch(worker));
  });
  const auto units = static_cast<int>(units_.size());
  const int lines = ceil_div(call.out.width, kMergedColumns);
  const int shares = std::min(ceil_div(workers_.count(), units), lines);
  workers_.pool().run(units * shares, [&](int task, int) {
    const DecodeUnit& unit = units_[task / shares];
    const Share share(lines, shares, task % shares);
    const int end = std::min((share.begin + share.size) * kMergedColumns, call.out.width);
    RunningSoftmax(workers_.floats(), unit.set, call.out.width, slot(unit.first_slot))
        .finish({unit.slots, slot_floats_, share.begin * kMergedColumns, end}, call.out,
                call.queries.statistics);
  });
  units_.clear();
}

void Attention::attend_expanded(const HostCache& cache, const Segment& segment,
                                const Queries& queries, const PackedMatrix& key_up,
                                const PackedMatrix& value_up, Tensor out) const {
  // Each share of the rows expands the keys again, so there are only as many as idle threads ask
  // for.
  const int shares = std::max(ceil_div(segment.rows, kExpandedQueries),
                              std::min(workers_.count() / out.heads, segment.rows / kTileKeys));
  workers_.pool().run(shares * out.heads, [&](int task, int worker) {
    const Share rows(segment.rows, shares, shares - 1 - task / out.heads);
    const QuerySet set{&segment, rows.begin, rows.size, task % out.heads, 1};
    const int key_width = queries.first.width + queries.second.width;
    float* scratch = workers_.scratch(worker);
    RunningSoftmax softmax(workers_.floats(), set, out.width,
                           carve(scratch, RunningSoftmax::state_floats(set.size(), out.width)));
    softmax.start(queries, carve(scratch, RunningSoftmax::query_floats(set.size(), key_width)));
    const Expander expander(workers_, worker, cache, key_up, value_up, scratch);
    for (int first = 0; first < set.visible(); first += kTileKeys) {
      softmax.attend(expander.expand(segment, set.first_head, first,
                                     std::min(kTileKeys, set.visible() - first)));
    }
    softmax.finish({1, 0, 0, out.width}, out);
  });
}

}  // namespace abyssal::cpu
