#include <cfloat>

#include "backend/cuda/kernels/radix.h"
#include "backend/cuda/kernels/routing.h"
#include "backend/cuda/kernels/staging.h"

namespace abyssal::cuda {
namespace {

// Routing runs on one warp for each row. Its keys are ranks, of which 0 is out of the running.

// A NaN ranks first, so that it reaches the logits and is reported.
__device__ uint32_t key_of(float value) {
  return rank_of(value < FLT_MAX ? fmaxf(value, -FLT_MAX) : FLT_MAX);
}

// The first of the largest keys, which is then out of the running. A lane reads only its own.
__device__ int take_best(uint32_t* keys, int count) {
  uint32_t best = 0;
  int index = 0;
  for (int i = lane(); i < count; i += kLanes) {
    if (keys[i] <= best) continue;
    best = keys[i];
    index = i;
  }
  const bool leads = best == ptx::warp_max(best);
  index = static_cast<int>(~ptx::warp_max(leads ? ~static_cast<uint32_t>(index) : 0));
  if (index % kLanes == lane()) keys[index] = 0;
  return index;
}

__device__ void score(RouterSpec::Scoring scoring, float* values, int count) {
  if (scoring == RouterSpec::Scoring::kSqrtSoftplus) {
    for (int i = lane(); i < count; i += kLanes)  // Written so that the exponential can't overflow.
      values[i] = sqrtf(fmaxf(values[i], 0) + log1pf(expf(-fabsf(values[i]))));
    return;
  }
  if (scoring == RouterSpec::Scoring::kSigmoid) {
    for (int i = lane(); i < count; i += kLanes) values[i] = 1 / (1 + expf(-values[i]));
    return;
  }
  float largest = -INFINITY;
  for (int i = lane(); i < count; i += kLanes) largest = fmaxf(largest, values[i]);
  largest = warp_reduce(largest, Largest());
  float sum = 0;
  for (int i = lane(); i < count; i += kLanes) sum += values[i] = expf(values[i] - largest);
  sum = warp_reduce(sum, Sum());
  for (int i = lane(); i < count; i += kLanes) values[i] /= sum;
}

__device__ void exclude_worst_groups(const RouterSpec& spec, uint32_t* keys, int count) {
  const int size = count / spec.groups;
  uint32_t* group_keys = keys + count;
  for (int group = lane(); group < spec.groups; group += kLanes) {
    uint32_t best = 0;
    uint32_t second = 0;
    for (int i = group * size; i < (group + 1) * size; ++i) {
      second = max(second, min(best, keys[i]));
      best = max(best, keys[i]);
    }
    const float runner_up = value_of(size > 1 ? second : best);
    group_keys[group] = key_of(value_of(best) + (spec.keys_per_group_score > 1 ? runner_up : 0));
  }
  for (int i = 0; i < spec.groups_kept; ++i) take_best(group_keys, spec.groups);
  __syncthreads();
  for (int i = lane(); i < count; i += kLanes) {
    if (group_keys[i / size] != 0) keys[i] = 0;
  }
}

__device__ void choose(const RouterSpec& spec, const float* scores, int count, const float* bias,
                       int32_t* chosen, int choices) {
  auto* keys = shared_array<uint32_t>();
  for (int i = lane(); i < count; i += kLanes)
    keys[i] = key_of(scores[i] + (bias != nullptr ? bias[i] : 0));
  __syncthreads();
  if (spec.groups_kept < spec.groups) exclude_worst_groups(spec, keys, count);
  for (int slot = 0; slot < choices; ++slot) {
    const int expert = take_best(keys, count);
    if (slot % kLanes == lane()) chosen[slot] = expert;
  }
}

__device__ void route_row(const Router& router, int row) {
  const RouterSpec& spec = router.spec;
  float* scores = router.logits.at(row);
  const float* bias = router.bias.data;
  int32_t* chosen = router.chosen.at(row);
  const int choices = router.chosen.width;
  score(spec.scoring, scores, router.logits.width);
  if (router.table.width == 0) {
    choose(spec, scores, router.logits.width, bias, chosen, choices);
  } else {
    for (int slot = lane(); slot < choices; slot += kLanes)
      chosen[slot] = router.table.at(*router.tokens.at(row))[slot];
  }
  __syncthreads();

  float sum = 0;
  for (int slot = 0; slot < choices; ++slot) sum += scores[chosen[slot]];
  const float divisor = spec.normalize ? sum + 1e-20F : 1;
  for (int slot = lane(); slot < choices; slot += kLanes) {
    const int expert = chosen[slot];
    // NOLINTNEXTLINE(misc-redundant-expression): a test for NaN.
    const bool damaged = bias != nullptr && bias[expert] != bias[expert];
    router.weights.at(row)[slot] = damaged ? NAN : scores[expert] / divisor * spec.scale;
  }
}

// A counting sort by one block. The order within an expert is left to chance, and changes no
// result.
__device__ void sort_choices(const Choices& chosen, int tile_rows, int tile_count, RowTile* tiles,
                             int32_t* order) {
  auto* cursors = shared_array<int>();
  const int experts = chosen.count + 1;  // With the shared one.
  const int slots = chosen.slots();
  const auto for_each_choice = [&](const auto& body) {
    __syncthreads();
    for (int i = thread(); i < chosen.experts.rows * slots; i += threads()) {
      const int expert = chosen.at(i / slots, i % slots);
      if (expert != kNoExpert) body(i, atomicAdd(&cursors[expert], 1));
    }
    __syncthreads();
  };
  for (int expert = thread(); expert < experts; expert += threads()) cursors[expert] = 0;
  for_each_choice([](int, int) {});

  int choices_done = 0;
  int tiles_done = 0;
  for (int first = 0; first < experts; first += threads()) {
    const int expert = first + thread();
    const int count = expert < experts ? cursors[expert] : 0;
    const Scan<int> choices = block_scan(count);
    const Scan<int> runs = block_scan(ceil_div(count, tile_rows));
    const int start = choices_done + choices.before;
    if (expert < experts) cursors[expert] = start;
    for (int done = 0, tile = tiles_done + runs.before; done < count; done += tile_rows, ++tile)
      tiles[tile] = {expert, start + done, min(tile_rows, count - done)};
    choices_done += choices.total;
    tiles_done += runs.total;
  }
  for (int tile = tiles_done + thread(); tile < tile_count; tile += threads()) tiles[tile] = {};
  for_each_choice([&](int choice, int place) { order[place] = choice; });
}

}  // namespace

void route(const Stream& stream, const Router& router, const int32_t* live_rows) {
  const int shared_bytes = 4 * (router.logits.width + router.spec.groups);
  for_each_head(stream, router.logits.rows, 1, kLanes, shared_bytes, [=] __device__(int row, int) {
    if (live_rows == nullptr || row < *live_rows) return route_row(router, row);
    for (int slot = lane(); slot < router.chosen.width; slot += kLanes)
      router.chosen.at(row)[slot] = kNoExpert;
  });
}

Grouping group_by_expert(const Stream& stream, Scratch& scratch, const Choices& chosen, Tensor x,
                         const Inputs& inputs) {
  const int experts = chosen.count + 1;
  const int choices = x.rows * chosen.slots();
  // Routing is uneven, so leave room for a third more than the mean.
  const int tile_rows = tile_rows_for(std::min(x.rows, 4 * choices / (3 * chosen.count)));
  const int tile_count = std::min(choices, experts + choices / tile_rows);
  auto* tiles = scratch.take<RowTile>(tile_count);
  auto* order = scratch.take<int32_t>(choices);
  const int size = threads_for(std::max(choices, experts), 1024);
  const int pieces = ceil_div(inputs.width, size);
  for_each_head(stream, 1 + x.rows * pieces, 1, size, 4 * experts, [=] __device__(int block, int) {
    if (block == 0) return sort_choices(chosen, tile_rows, tile_count, tiles, order);
    const int row = (block - 1) / pieces;
    const int column = (block - 1) % pieces * threads() + thread();
    if (column < inputs.width) stage(inputs, row, 0, column, value_or_zero(x, row, 0, column));
  });
  return {tiles, order, tile_count, tile_rows, chosen.count};
}

void add_choices(const Stream& stream, const Mixture& mixture) {
  for_each_element(stream, mixture.out.rows, 1, mixture.out.width,
                   [=] __device__(int row, int, int column) { mixture.add_up(row, column); });
}

}  // namespace abyssal::cuda
