#include "backend/cpu/attention.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/cpu/expander.h"
#include "backend/cpu/record_tiles.h"
#include "backend/cpu/tiling.h"

namespace abyssal::cpu {
namespace {

// The most queries that share one reading or expansion of the keys.
constexpr int kAbsorbedQueries = 128;
constexpr int kExpandedQueries = 512;
constexpr int kUnitsPerThread = 16;  // At once.
constexpr int kMergedColumns = 16;   // The fewest in a task: a cache line of each result.

// A function of the row's own position alone, so that its result is the same in any batch and with
// any number of threads. The square root balances work for more threads against a longer merge.
int keys_per_split(int visible) {
  return kTileKeys * static_cast<int>(std::ceil(std::sqrt(ceil_div(visible, kTileKeys)) / 2));
}

int splits_of(int visible) { return ceil_div(visible, keys_per_split(visible)); }

// For one tile in floats, or two in integers.
int64_t tile_floats(int width) {
  return std::max(kTileKeys * row_stride(width), 2 * slice_floats(width));
}

}  // namespace

bool suits_integers(CacheFormat format, std::initializer_list<int> widths) {
  return format != CacheFormat::kF32 && std::ranges::all_of(widths, [](int width) {
           return width % kSliceColumns == 0 && width <= kMostIntegerColumns;
         });
}

bool suits_integers(const RecordSpec& spec) {
  return suits_integers(spec.format, {first_part(spec), spec.width() - first_part(spec)});
}

// Those who ask for statistics hold them to float32's rounding.
const IntegerKernels* Attention::integers_for(const Call& call) const {
  const IntegerKernels& kernels = workers_.integers();
  const bool suits = suits_integers(call.either().spec()) && call.queries.max_and_lse.width == 0;
  return suits && kernels.attend != nullptr ? &kernels : nullptr;
}

// For the largest unit, and enough small ones to keep the threads busy.
int64_t Attention::decode_floats(const Limits& limits) const {
  const int tiles = ceil_div(limits.context + limits.window, kTileKeys);
  const int most_splits = 2 * static_cast<int>(std::sqrt(tiles)) + 3;
  return most_splits * RunningSoftmax::state_floats(kAbsorbedQueries, limits.record_width) +
         int64_t{kTasksPerThread} * workers_.count() *
             RunningSoftmax::state_floats(2 * kMaxVectorLanes, limits.record_width);
}

int64_t Attention::scratch_bytes(const Limits& limits) const { return 4 * decode_floats(limits); }

int64_t Attention::worker_floats(const Limits& limits) {
  const int64_t absorbed = 2 * RunningSoftmax::state_floats(kAbsorbedQueries, limits.record_width) +
                           tile_floats(limits.record_width);
  if (limits.expanded_width == 0) return absorbed;
  return std::max(absorbed, RunningSoftmax::state_floats(kExpandedQueries, limits.expanded_width) +
                                Expander::floats(limits.record_width, limits.expanded_width));
}

void Attention::reserve(const Limits& limits) {
  decode_floats_ = decode_floats(limits);
  states_ = Mapping(scratch_bytes(limits));
  units_.reserve(int64_t{kUnitsPerThread} * workers_.count());
}

void Attention::attend(const Call& call, std::span<const Segment> segments) {
  attend_decode(call, segments);
  for (const Segment& segment : segments) {
    if (segment.rows > kMaxDecodeRows) attend_prompt(call, segment);
  }
}

void Attention::scan(const Call& call, const QuerySet& set, const KeyRange& keys,
                     float* scratch) const {
  const RecordSpec& spec = call.either().spec();
  const int group = set.first_head / call.heads_per_group();
  const int32_t* selected = call.queries.selection.at(set.segment->first_row + set.first_index);
  const int tokens = call.tokens_seen(set);
  const int recent = call.window_keys(tokens);
  const auto record = [&](int key) {
    key -= recent;
    if (key < 0) return call.window->record(*set.segment, group, tokens + key);
    return call.cache->record(*set.segment, group, call.sparse() ? selected[key] : key);
  };
  const IntegerKernels* integers = integers_for(call);
  float* const buffer = carve(scratch, tile_floats(spec.width()));
  RecordTiles tiles(workers_, call.either(), keys.begin, keys.end, record,
                    integers != nullptr ? reinterpret_cast<TileSlice*>(buffer) : nullptr);
  float* state = keys.states;
  RunningSoftmax softmax(workers_.floats(), integers, set, call.out.width, state);
  softmax.start(call.queries, call.is_causal_prefix(), scratch);

  while (tiles.advance()) {
    if (tiles.first() > keys.begin && tiles.first() % keys.split == 0)
      softmax.restart(state += keys.state_stride);
    const TileExtent extent{spec.key_width(), spec.value_width(), tiles.first(), tiles.count()};
    if (integers != nullptr) {
      softmax.attend(IntegerTile{extent, tiles.slices(),
                                 tiles.slices() + spec.value_offset() / kSliceColumns,
                                 tiles.next()});
    } else {
      const int64_t stride = row_stride(spec.width());
      for (int i = 0; i < extent.count; ++i) tiles.widen(i, buffer + i * stride);
      softmax.attend(KeyTile{extent, buffer, buffer + spec.value_offset(), stride});
    }
  }
}

void Attention::attend_prompt(const Call& call, const Segment& segment) const {
  const int head_shares = ceil_div(call.heads_per_group(), kAbsorbedQueries);
  const int rows_per_task = call.is_causal_prefix()
                                ? kAbsorbedQueries / ceil_div(call.heads_per_group(), head_shares)
                                : 1;
  const int row_tasks = ceil_div(segment.rows, rows_per_task);
  const int head_tasks = call.either().spec().groups * head_shares;
  workers_.pool().run(row_tasks * head_tasks, [&](int task, int worker) {
    const int first = (row_tasks - 1 - task / head_tasks) * rows_per_task;  // Late rows see most.
    const int group = task % head_tasks / head_shares;
    const Share heads(call.heads_per_group(), head_shares, task % head_shares);
    const QuerySet set{&segment, first, std::min(rows_per_task, segment.rows - first),
                       group * call.heads_per_group() + heads.begin, heads.size};
    float* scratch = workers_.scratch(worker);
    float* state = carve(scratch, RunningSoftmax::state_floats(set.size(), call.out.width));
    const int keys = call.keys(call.tokens_seen(set));
    scan(call, set, {0, keys, keys, state}, scratch);
    RunningSoftmax(workers_.floats(), integers_for(call), set, call.out.width, state)
        .finish({1, 0, 0, call.out.width}, call.queries, call.out);
  });
}

void Attention::attend_decode(const Call& call, std::span<const Segment> segments) {
  const int heads_per_group = call.heads_per_group();
  // Calls body(set) for each unit of up to that many queries. A step's drafts join its row while
  // their keys are split alike, but not in floats, where a masked value's NaN would spread.
  const auto for_each_set = [&](int queries, const auto& body) {
    const int heads = std::min(queries, heads_per_group);
    const int most_rows =
        call.is_causal_prefix() && integers_for(call) != nullptr ? queries / heads : 1;
    for (const Segment& segment : segments) {
      const auto split = [&](int index) {
        return keys_per_split(call.keys(segment.cached + index + 1));
      };
      for (int index = 0, rows = 0; index < segment.rows && segment.rows <= kMaxDecodeRows;
           index += rows) {
        rows = std::min(most_rows, segment.rows - index);
        while (split(index + rows - 1) != split(index)) --rows;
        for (int head = 0, count = 0; head < call.out.heads; head += count) {
          count = std::min(heads, heads_per_group - head % heads_per_group);
          body(QuerySet{&segment, index, rows, head, count});
        }
      }
    }
  };
  const auto splits_for = [&](const QuerySet& set) {
    return splits_of(call.keys(call.tokens_seen(set)));
  };

  // Queries stay together, sharing the reading of the keys, unless that would leave threads idle.
  int queries = kAbsorbedQueries;
  for (; queries > workers_.floats().lanes; queries /= 2) {
    int64_t splits = 0;
    for_each_set(queries, [&](const QuerySet& set) { splits += splits_for(set); });
    if (splits >= 2L * workers_.count()) break;
  }

  int64_t used = 0;
  for_each_set(queries, [&](const QuerySet& set) {
    const int64_t stride = RunningSoftmax::state_floats(set.size(), call.out.width);
    const int splits = splits_for(set);
    if (used + splits * stride > decode_floats_ || units_.size() == units_.capacity()) {
      run_units(call);
      used = 0;
    }
    units_.push_back({set, states_.as<float>() + used, stride, splits});
    used += splits * stride;
  });
  run_units(call);
}

void Attention::run_units(const Call& call) {
  if (units_.empty()) return;
  const auto pairs_of = [&](const DecodeUnit& unit) {
    return int64_t{unit.set.size()} * call.keys(call.tokens_seen(unit.set));
  };
  const int64_t pairs =
      std::transform_reduce(units_.begin(), units_.end(), int64_t{0}, std::plus(), pairs_of);
  int tasks = 0;
  for (DecodeUnit& unit : units_) {
    const int64_t wanted = ceil_div(pairs_of(unit) * 2 * workers_.count(), pairs);
    unit.first_task = tasks;
    tasks += unit.tasks = static_cast<int>(std::min<int64_t>(wanted, unit.splits));
  }
  workers_.pool().run(tasks, [&](int task, int worker) {
    const DecodeUnit& unit =
        *std::prev(std::ranges::upper_bound(units_, task, {}, &DecodeUnit::first_task));
    const int keys = call.keys(call.tokens_seen(unit.set));
    const int split = keys_per_split(keys);
    const Share own(unit.splits, unit.tasks, task - unit.first_task);
    scan(call, unit.set,
         {own.begin * split, std::min((own.begin + own.size) * split, keys), split,
          unit.states + own.begin * unit.state_stride, unit.state_stride},
         workers_.scratch(worker));
  });

  const auto units = static_cast<int>(units_.size());
  const int lines = ceil_div(call.out.width, kMergedColumns);
  const int shares = std::min(ceil_div(workers_.count(), units), lines);
  workers_.pool().run(units * shares, [&](int task, int) {
    const DecodeUnit& unit = units_[task / shares];
    const Share share(lines, shares, task % shares);
    const int end = std::min((share.begin + share.size) * kMergedColumns, call.out.width);
    RunningSoftmax(workers_.floats(), integers_for(call), unit.set, call.out.width, unit.states)
        .finish({unit.splits, unit.state_stride, share.begin * kMergedColumns, end}, call.queries,
                call.out);
  });
  units_.clear();
}

void Attention::attend_expanded(const HostCache& cache, const Segment& segment,
                                const Queries& queries, const PackedMatrix& key_up,
                                const PackedMatrix& value_up, Tensor out) const {
  const bool integers =
      workers_.integers().attend != nullptr &&
      suits_integers(cache.spec().format, {cache.spec().first_width, queries.first.width,
                                           queries.second.width, out.width});
  // Each share of the rows expands the keys again, so there are only as many as idle threads ask
  // for.
  const int shares = std::max(ceil_div(segment.rows, kExpandedQueries),
                              std::min(workers_.count() / out.heads, segment.rows / kTileKeys));
  workers_.pool().run(shares * out.heads, [&](int task, int worker) {
    const Share rows(segment.rows, shares, shares - 1 - task / out.heads);
    const QuerySet set{&segment, rows.begin, rows.size, task % out.heads, 1};
    const int key_width = queries.first.width + queries.second.width;
    float* scratch = workers_.scratch(worker);
    RunningSoftmax softmax(workers_.floats(), integers ? &workers_.integers() : nullptr, set,
                           out.width,
                           carve(scratch, RunningSoftmax::state_floats(set.size(), out.width)));
    softmax.start(queries, true,
                  carve(scratch, RunningSoftmax::query_floats(set.size(), key_width)));
    Expander expander(workers_, worker, {cache, segment, set.visible()}, key_up, value_up,
                      set.first_head, integers, scratch);
    while (expander.advance())
      integers ? softmax.attend(expander.integer_tile()) : softmax.attend(expander.tile());
    softmax.finish({1, 0, 0, out.width}, queries, out);
  });
}

}  // namespace abyssal::cpu
