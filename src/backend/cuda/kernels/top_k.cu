#include "backend/cuda/kernels/indexer.h"
#include "backend/cuda/kernels/radix.h"

namespace abyssal::cuda {
namespace {

// Each warp takes a run of the scores, counts those that it will write, and then writes them.
template <typename RankAt>
__device__ void write_best(const RankAt& rank_at, int count, int wanted, int32_t* out) {
  const Cut cut = find_cut(count, wanted, [&](int i) { return Item{rank_at(i), 1}; });
  const int run = round_up(ceil_div(count, warps()), kLanes);
  const int begin = warp() * run;
  const int end = min(begin + run, count);
  uint64_t counts = 0;  // Of those above the cut, and in the high half of those at it.
#pragma unroll 4
  for (int i = begin + lane(); i < end; i += kLanes) {
    const uint32_t rank = rank_at(i);
    counts += rank > cut.rank ? 1 : rank == cut.rank ? uint64_t{1} << 32 : 0;
  }
  counts = ptx::shuffle(block_scan(counts).before, 0);

  auto above = static_cast<int>(counts & UINT32_MAX);
  auto tied = static_cast<int>(counts >> 32);
  const int room = wanted - static_cast<int>(cut.above);  // For ties.
  const uint32_t earlier = (1U << lane()) - 1;
  for (int first = begin; first < end; first += kLanes) {
    const int i = first + lane();
    const uint32_t rank = i < end ? rank_at(i) : 0;  // Below any score's.
    const uint32_t above_lanes = ptx::ballot(rank > cut.rank);
    const uint32_t tied_lanes = ptx::ballot(rank == cut.rank);
    const int tied_before = tied + __popc(tied_lanes & earlier);
    if (rank > cut.rank || (rank == cut.rank && tied_before < room))
      out[above + __popc(above_lanes & earlier) + min(tied_before, room)] = i;
    above += __popc(above_lanes);
    tied += __popc(tied_lanes);
  }
}

// The newest block, and the others whose best keys have the highest scores.
__device__ void write_best_blocks(const float* scores, const BlockLists& lists, int row) {
  const auto peak_of = [&](int block) {
    uint32_t peak = 0;
#pragma unroll 1
    for (int i = 0; i < lists.block_keys; ++i)
      peak = max(peak, rank_of(scores[block * lists.block_keys + i]));
    return peak;
  };
  const int newest = lists.blocks_seen(row) - 1;
  const int others = lists.blocks.width - 1;
  if (thread() == 0) lists.blocks.at(row)[others] = newest;
  if (others > 0) write_best(peak_of, newest, others, lists.blocks.at(row));
}

// A bitonic sort in shared memory, of `size` entries: the power of two that holds the row.
__device__ void put_best_first(const float* scores, int count, int size, int row,
                               const Selection& out) {
  auto* entries = shared_array<uint64_t>();
  int32_t* positions = out.positions.at(row);
  for (int i = thread(); i < size; i += threads()) {
    entries[i] = i < count ? uint64_t{rank_of(scores[positions[i]])} << 32 |
                                 static_cast<uint32_t>(~positions[i])
                           : 0;
  }
  for (int run = 2; run <= size; run *= 2) {
    for (int gap = run / 2; gap > 0; gap /= 2) {
      __syncthreads();
      for (int pair = thread(); pair < size / 2; pair += threads()) {
        const int i = 2 * pair - (pair & (gap - 1));
        const uint64_t first = entries[i];
        const uint64_t second = entries[i + gap];
        if ((first < second) != ((i & run) == 0)) continue;
        entries[i] = second;
        entries[i + gap] = first;
      }
    }
  }
  __syncthreads();
  for (int i = thread(); i < out.positions.width; i += threads()) {
    positions[i] = ~static_cast<int32_t>(entries[i]);
    if (out.scores.data != nullptr)
      out.scores.set(row, 0, i, i < count ? scores[positions[i]] : -INFINITY);
  }
}

}  // namespace

void top_k(const Stream& stream, const Rows& rows, Tensor scores, const Selection& out) {
  const int wanted = out.positions.width;
  for_each_head(stream, rows.count, 1, threads_to_cut(scores.width), kCutBytes,
                [=] __device__(int row, int) {
                  const int count = rows.data[row].keys;
                  const auto rank_at = [own = scores.at(row)](int i) { return rank_of(own[i]); };
                  if (count > wanted)
                    return write_best(rank_at, count, wanted, out.positions.at(row));
                  for (int i = thread(); i < count; i += threads()) out.positions.at(row)[i] = i;
                });
  if (const BlockLists lists = out.best_blocks; lists.block_keys > 0) {
    for_each_head(stream, rows.count, 1, threads_to_cut(scores.width / lists.block_keys), kCutBytes,
                  [=] __device__(int row, int) {
                    if (lists.has_list(row)) write_best_blocks(scores.at(row), lists, row);
                  });
  }
  if (!out.best_first) return;
  const auto size = static_cast<int>(std::bit_ceil(static_cast<unsigned>(wanted)));
  for_each_head(stream, rows.count, 1, threads_for(size / 2, 1024), 8 * size,
                [=] __device__(int row, int) {
                  put_best_first(scores.at(row), min(rows.data[row].keys, wanted), size, row, out);
                });
}

}  // namespace abyssal::cuda
