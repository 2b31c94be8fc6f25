#include "backend/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "backend/cpu/expander.h"
#include "backend/cpu/tiling.h"

namespace abyssal::cpu {
namespace {

// The most queries that share one reading or expansion of the keys.
constexpr int kDecodeQueries = 32;
constexpr int kPromptQueries = 128;
constexpr int kExpandedQueries = 512;
constexpr int kRecordsAhead = 3;
constexpr int kMergedColumns = 16;  // The fewest in a task: a cache line of each result.

// A function of the row's own position alone, so that its result is the same in any batch and with
// any number of threads. The square root balances work for more threads against a longer merge.
int keys_per_split(int visible) {
  return kTileKeys * static_cast<int>(std::ceil(std::sqrt(ceil_div(visible, kTileKeys)) / 2));
}

int splits_of(int visible) { return ceil_div(visible, keys_per_split(visible)); }

// The integer kernels round a little, so only a cache that is in integers already gets them.
bool suits_integers(const IntegerKernels& kernels, const RecordSpec& spec, int key_width,
                    int value_width) {
  return kernels.attend_records != nullptr && spec.format == CacheFormat::kQ8 &&
         spec.width() <= kMostRecordBlocks * kBlockColumns &&
         spec.second_width % kBlockColumns == 0 && key_width % kBlockColumns == 0 &&
         value_width % kBlockColumns == 0;
}

}  // namespace

int Attention::slots_for(const Limits& limits) const {
  const int tiles = ceil_div(limits.context + limits.window, kTileKeys);
  const int most_splits = 2 * static_cast<int>(std::sqrt(tiles)) + 3;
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

void Attention::attend(const Call& call, std::span<const Segment> segments) {
  attend_decode(call, segments);
  for (const Segment& segment : segments) {
    if (segment.rows > kMaxDecodeRows) attend_prompt(call, segment);
  }
}

// Starts `softmax` and shows it the keys [begin, end) of those that the set attends to.
void Attention::scan(const Call& call, const QuerySet& set, RunningSoftmax& softmax, int begin,
                     int end, float* scratch) const {
  const RecordSpec& spec = call.either().spec();
  const int group = set.first_head / call.heads_per_group();
  const int64_t stride = row_stride(spec.width());
  float* widened = carve(scratch, kTileKeys * stride);
  const int32_t* selected = call.queries.selection.at(set.segment->first_row + set.first_index);
  const int recent = call.window_keys(set.visible());
  const auto record = [&](int key) {
    key = std::min(key, end - 1) - recent;
    if (key < 0) return call.window->record(*set.segment, group, set.visible() + key);
    return call.cache->record(*set.segment, group, call.sparse() ? selected[key] : key);
  };
  const RecordLayout& layout = call.either().layout();
  const auto fetch = [&](const std::byte* upcoming) {
    for (int at = 0; at < layout.bytes; at += 64) __builtin_prefetch(upcoming + at);
  };
  const bool integers =
      suits_integers(workers_.integers(), spec, spec.key_width(), spec.value_width());

  const std::byte* records[2 * kTileKeys];  // This tile's and the next's.
  for (int i = 0; i < kTileKeys; ++i) records[kTileKeys + i] = record(begin + i);
  // The integer kernel reads across the records, and fetches only the tile after its own.
  for (int i = 0; integers && i < std::min(kTileKeys, end - begin); ++i)
    fetch(records[kTileKeys + i]);
  softmax.start(call.queries, call.is_causal_prefix(), scratch);
  if (integers) softmax.pack_queries(workers_.integers(), spec.key_width() - layout.tail);

  for (int first = begin; first < end; first += kTileKeys) {
    for (int i = 0; i < kTileKeys; ++i)
      records[i] = std::exchange(records[kTileKeys + i], record(first + kTileKeys + i));
    const TileExtent extent{spec.key_width(), spec.value_width(), first,
                            std::min(kTileKeys, end - first)};
    if (integers) {
      softmax.attend(workers_.integers().attend_records, {extent, &layout, records});
      continue;
    }
    for (int i = 0; i < extent.count; ++i) {
      // The processor can't guess the next page, still less the next selected record.
      fetch(records[i + kRecordsAhead]);
      workers_.floats().widen_record(layout, records[i], widened + i * stride);
    }
    softmax.attend(workers_.floats().attend,
                   {extent, widened, widened + spec.value_offset(), stride});
  }
}

void Attention::attend_prompt(const Call& call, const Segment& segment) const {
  const int head_shares = ceil_div(call.heads_per_group(), kPromptQueries);
  const int rows_per_task =
      call.is_causal_prefix() ? kPromptQueries / ceil_div(call.heads_per_group(), head_shares) : 1;
  const int row_tasks = ceil_div(segment.rows, rows_per_task);
  const int head_tasks = call.either().spec().groups * head_shares;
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
    softmax.finish({1, 0, 0, call.out.width}, call.queries, call.out);
  });
}

void Attention::attend_decode(const Call& call, std::span<const Segment> segments) {
  const int groups = call.either().spec().groups;
  const auto for_each_row = [&](const auto& body) {
    for (const Segment& segment : segments) {
      for (int i = 0; i < segment.rows && segment.rows <= kMaxDecodeRows; ++i) {
        body(segment, i, splits_of(call.keys(segment.cached + i + 1)));
      }
    }
  };

  // Heads stay together, sharing the reading of the keys, unless that would leave threads idle.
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
        .finish({unit.slots, slot_floats_, share.begin * kMergedColumns, end}, call.queries,
                call.out);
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
    softmax.start(queries, true,
                  carve(scratch, RunningSoftmax::query_floats(set.size(), key_width)));
    const bool integers = suits_integers(workers_.integers(), cache.spec(), key_width, out.width);
    if (integers) softmax.pack_queries(workers_.integers(), key_width);
    const Expander expander(workers_, worker, cache, key_up, value_up, scratch);
    for (int first = 0; first < set.visible(); first += kTileKeys) {
      const KeyTile tile = expander.expand(segment, set.first_head, first,
                                           std::min(kTileKeys, set.visible() - first));
      if (integers) {
        softmax.attend(workers_.integers().attend_packed, expander.pack(tile));
      } else {
        softmax.attend(workers_.floats().attend, tile);
      }
    }
    softmax.finish({1, 0, 0, out.width}, queries, out);
  });
}

}  // namespace abyssal::cpu
