// Keys lie along the rows of the product and heads along its columns. A warp keeps one query's
// heads and their weights in registers, so the ReLU and the sum over heads never leave them. The
// warps of a block share each tile of keys, which is thus read once for up to eight queries.
#include "backend/batch.h"
#include "backend/cuda/kernels/indexer.h"
#include "backend/cuda/kernels/plan.h"
#include "backend/cuda/kernels/widen.h"

namespace abyssal::cuda {
namespace {

constexpr int kTileKeys = 64;
constexpr int kWidth = 128;
constexpr int kHeads = 64;
constexpr int kScaleOffset = 2 * kWidth;  // A tile's row is a key in 16 bits, and then its scale.
constexpr int kRowBytes = kScaleOffset + 16;
constexpr int kTileBytes = kTileKeys * kRowBytes;
constexpr int kStages = 3;  // Tiles on their way from memory.
constexpr int kLeastWarps = 4;
constexpr int kMaxWarps = 8;
constexpr int kClusterRows = 4;
// A lane's part of a query: pairs of [8 heads][8 columns], and then the weights of its sums' heads.
constexpr int kPairWords = kHeads * kWidth / 2 / kLanes;
constexpr int kQueryWords = kPairWords + kHeads / 4;

struct IndexerParams {
  Scoring problem;
  Plan plan;
  Tensor out;
  bool packed;
  int block_rows;       // A power of two.
  uint32_t* fragments;  // [rows][kQueryWords / 4][lanes][4].
};

void make_fragments(const Stream& stream, const Scoring& problem, uint32_t* fragments) {
  constexpr int kRowWords = kQueryWords * kLanes;
  for_each_element(stream, problem.rows.count, 1, kRowWords, [=] __device__(int row, int, int i) {
    const int owner = i / 4 % kLanes;
    const int word = i / (4 * kLanes) * 4 + i % 4;
    uint32_t& out = fragments[int64_t{row} * kRowWords + i];
    if (word >= kPairWords) {
      const int head = (word - kPairWords) / 2 * 8 + owner % 4 * 2 + word % 2;
      out = head < problem.heads ? bits_of(problem.weights.get(row, 0, head)) : 0;
      return;
    }
    const int head = word / (kWidth / 8) * 8 + owner / 4;
    const auto value_at = [&](int column) {
      const bool real = head < problem.heads && column < problem.queries.width;
      return real ? problem.queries.get(row, head, column) : 0;
    };
    const int column = word % (kWidth / 8) * 8 + owner % 4 * 2;
    const float first = value_at(column);
    const float second = value_at(column + 1);
    out = problem.keys.element == Element::kF16 ? ptx::pack<true>(first, second)
                                                : ptx::pack(first, second);
  });
}

// A thread fetches part of one key of each tile into slots of its own, and widens those same bytes,
// so only the finished tile needs a barrier. In a cluster of two, each block does that for half of
// the keys, and writes them into the tiles of both.
template <int kCluster>
class KeyTiles {
 public:
  static constexpr int stage_bytes(const IndexKeys& keys, int threads) {
    return kTileKeys / kCluster * kWidth * bytes_of(keys.element) + 4 * threads;
  }
  static constexpr int shared_bytes(const IndexKeys& keys, int threads) {
    return 2 * kTileBytes + kStages * stage_bytes(keys, threads);
  }

  __device__ explicit KeyTiles(const Scoring& problem) : problem_(problem) {
    if (kCluster > 1) ptx::cluster_barrier();  // The other block's memory exists from here on.
  }

  __device__ void start(const Piece& piece) {
    row_ = piece.span.first_row;
    table_ = problem_.rows.data[row_].table;
    position_ = piece.span.first_key + piece.first_tile * kTileKeys + own_key();
    end_ = min(piece.span.first_key + piece.end_tile * kTileKeys, piece.span.end_key);
    ptx::wait_for_copies<0>();
    look_ahead();
    for (int i = 0; i < kStages; ++i) fetch();
  }

  // For the whole cluster. The result stays valid during the next call.
  __device__ const std::byte* next() {
    const IndexKeys& keys = problem_.keys;
    second_tile_ = !second_tile_;
    std::byte* tile = ptx::shared_memory() + (second_tile_ ? kTileBytes : 0);
    std::byte* row = tile + own_key() * kRowBytes;
    const auto put = [&](int at, auto value) {
      as<decltype(value)>(row + at) = value;
      if (kCluster > 1) as<decltype(value)>(ptx::in_block(row + at, 1 - rank())) = value;
    };
    ptx::wait_for_copies<kStages - 1>();
    for_each_chunk([&](int at, const std::byte* slot) {
      const uint4 chunk = as<uint4>(slot);
      if (bytes_of(keys.element) == 2) return put(at, chunk);
      put(2 * at, widen<false>({chunk.x, chunk.y}, keys.element == Element::kFp8));
      put(2 * at + 16, widen<false>({chunk.z, chunk.w}, keys.element == Element::kFp8));
    });
    if (thread() % sharers() == 0)
      put(kScaleOffset, keys.scales.data != nullptr ? as<float>(scale_slot()) : 1.0F);
    fetch();
    if (kCluster > 1) {
      ptx::cluster_barrier();
    } else {
      __syncthreads();
    }
    return tile;
  }

  __device__ static int rank() { return kCluster > 1 ? static_cast<int>(blockIdx.x) : 0; }

 private:
  __device__ static int sharers() { return threads() * kCluster / kTileKeys; }  // Of a key.
  __device__ static int own_key() { return (rank() * threads() + thread()) / sharers(); }

  __device__ std::byte* stage() const {
    return ptx::shared_memory() + (2 * kTileBytes + stage_ * stage_bytes(problem_.keys, threads()));
  }
  __device__ std::byte* scale_slot() const { return stage() + 4 * thread(); }

  // Calls body(offset in the key, slot) for each of this thread's 16 bytes.
  template <typename Body>
  __device__ void for_each_chunk(const Body& body) const {
    std::byte* slot = stage() + (4 * threads() + 16 * thread());
#pragma unroll 1
    for (int at = thread() % sharers() * 16; at < kWidth * bytes_of(problem_.keys.element);
         at += 16 * sharers(), slot += 16 * threads()) {
      body(at, slot);
    }
  }

  __device__ void look_ahead() {
    const int position = position_ < end_ ? problem_.within.position_of(row_, position_) : -1;
    slot_ = problem_.keys.codes.find(problem_.rows.tables, table_, position);
    position_ += kTileKeys;
  }

  __device__ void fetch() {
    const IndexKeys& keys = problem_.keys;
    const bool held = keys.codes.holds(slot_);
    const std::byte* key = keys.codes.data + (held ? keys.codes.offset(slot_) : 0);
    const int real_bytes = held ? keys.width * bytes_of(keys.element) : 0;
    for_each_chunk([&](int at, std::byte* slot) {
      ptx::copy_async(slot, key + (at < real_bytes ? at : 0), at < real_bytes);
    });
    if (keys.scales.data != nullptr && thread() % sharers() == 0) {
      ptx::copy_async<4>(scale_slot(), keys.scales.data + (held ? keys.scales.offset(slot_) : 0),
                         held);
    }
    ptx::commit_copies();
    stage_ = (stage_ + 1) % kStages;
    look_ahead();
  }

  const Scoring& problem_;
  int row_ = 0;
  int table_ = 0;
  int position_ = 0;
  int end_ = 0;
  Slot slot_;
  int stage_ = 0;
  bool second_tile_ = false;
};

template <bool kHalf>
class Query {
 public:
  __device__ Query(const IndexerParams& params, int row)
      : many_heads_(params.problem.heads > kHeads / 2) {
    const uint4* own = &as<uint4>(params.fragments + int64_t{row} * kQueryWords * kLanes) + lane();
#pragma unroll
    for (int i = 0; i < kQueryWords; i += 4) {
      const uint4 chunk = own[i / 4 * kLanes];
      words_[i] = chunk.x;
      words_[i + 1] = chunk.y;
      words_[i + 2] = chunk.z;
      words_[i + 3] = chunk.w;
    }
  }

  // Of 16 keys. Lane 4g + t gets that of key g, or for an odd t that of key g + 8.
  __device__ float score(const std::byte* rows) const {
    float dots[kHeads / 8][4] = {};
#pragma unroll
    for (int step = 0; step < kWidth / 16; ++step) {
      uint32_t keys[4];
      ptx::load_matrices(keys, rows + (lane() % 16 * kRowBytes + lane() / 16 * 16 + 32 * step));
#pragma unroll
      for (int run = 0; run < kHeads / 8; ++run) {
        const uint32_t* pairs = &words_[run * kWidth / 8 + 2 * step];
        if (run < kHeads / 16 || many_heads_) ptx::mma<kHalf>(dots[run], keys, pairs[0], pairs[1]);
      }
    }
    float totals[2] = {};
#pragma unroll
    for (int i = 0; i < kHeads / 2; ++i) {
      float& total = totals[i % 4 / 2];
      total = fmaf(float_of(words_[kPairWords + i / 4 * 2 + i % 2]),
                   ptx::rectify(dots[i / 4][i % 4]), total);
    }
    const bool odd = lane() % 2 != 0;
    float total = odd ? totals[1] : totals[0];
    total += ptx::shuffle(odd ? totals[0] : totals[1], lane() ^ 1);
    total += ptx::shuffle(total, lane() ^ 2);
    return total * as<float>(rows + ((lane() / 4 + (odd ? 8 : 0)) * kRowBytes + kScaleOffset));
  }

 private:
  bool many_heads_;
  uint32_t words_[kQueryWords];
};

__device__ void store_score(const IndexerParams& params, int row, int first_key, int end, int key,
                            float score) {
  const int column = params.packed ? key - first_key : key;
  if (key >= first_key && key < end && column < params.out.width)
    params.out.at(row)[column] = score;
}

// The grid is [kCluster, parts].
template <int kCluster, bool kHalf>
__global__ void __launch_bounds__(kMaxWarps* kLanes, 1)
    score_tiles(const __grid_constant__ IndexerParams params) {
  KeyTiles<kCluster> tiles(params.problem);
  const int member = tiles.rank() * params.block_rows + warp() % params.block_rows;
  params.plan.for_each_piece(static_cast<int>(blockIdx.y), [&](const Piece& piece) {
    tiles.start(piece);
    const bool busy = member < piece.span.rows;
    const int row = piece.span.first_row + (busy ? member : 0);
    const Row own = params.problem.rows.data[row];
    const Query<kHalf> query(params, row);
    for (int index = piece.first_tile; index < piece.end_tile; ++index) {
      const std::byte* tile = tiles.next();
#pragma unroll 1
      for (int first = warp() / params.block_rows * 16; busy && first < kTileKeys;
           first += warps() / params.block_rows * 16) {
        const float score = query.score(tile + first * kRowBytes);
        const int key =
            piece.span.first_key + index * kTileKeys + first + lane() / 4 + lane() % 2 * 8;
        if (lane() % 4 < 2) store_score(params, row, own.first_key, own.keys, key, score);
      }
    }
  });
  ptx::wait_for_copies<0>();
}

// In float32 on the ordinary cores, a key to a thread: for the exact mode, and for other shapes.
__global__ void score_plainly(const __grid_constant__ IndexerParams params) {
  const Scoring& problem = params.problem;
  const IndexKeys& keys = problem.keys;
  params.plan.for_each_piece(static_cast<int>(blockIdx.y), [&](const Piece& piece) {
    const int row = piece.span.first_row;
    const Row own = problem.rows.data[row];
    for (int index = piece.first_tile; index < piece.end_tile; ++index) {
      const int key = own.first_key + index * kTileKeys + thread();
      const int position = key < own.keys ? problem.within.position_of(row, key) : -1;
      const Slot slot = keys.codes.find(problem.rows.tables, own.table, position);
      float score = 0;
      for (int head = 0; keys.codes.holds(slot) && head < problem.heads; ++head) {
        float dot = 0;
        for (int i = 0; i < problem.queries.width; ++i) {
          float query = problem.queries.get(row, head, i);
          if (bytes_of(keys.element) == 1) query = from_bf16(to_bf16(query));
          dot = fmaf(query, read(keys.codes.data + keys.codes.offset(slot), keys.element, i), dot);
        }
        score = fmaf(problem.weights.get(row, 0, head), ptx::rectify(dot), score);
      }
      if (keys.codes.holds(slot) && keys.scales.data != nullptr)
        score *= as<float>(keys.scales.data + keys.scales.offset(slot));
      store_score(params, row, own.first_key, own.keys, key, score);
    }
  });
}

// The same rows, each by itself, with the keys of its list.
Rows listed_rows(const Stream& stream, const Rows& rows, const BlockLists& lists, Row* room) {
  for_each_element(stream, rows.count, 1, 1, [=] __device__(int row, int, int) {
    room[row] = {lists.keys_of(row), 0, rows.data[row].table};
  });
  return {room, rows.count, 1, rows.tables};
}

void turn_into_positions(const Stream& stream, const BlockLists& lists, IndexTensor keys) {
  for_each_element(stream, keys.rows, 1, keys.width, [=] __device__(int row, int, int i) {
    if (i < lists.keys_of(row)) keys.at(row)[i] = lists.position_of(row, keys.at(row)[i]);
  });
}

int64_t selection_row_bytes(int most_keys) {
  return 4 * int64_t{most_keys} + int64_t{sizeof(Row)} + scoring_scratch_bytes(1) - Scratch::kSlack;
}

int rows_at_once(int rows, int most_keys, int64_t bytes) {
  const int64_t fitting = bytes / selection_row_bytes(most_keys);
  return fitting >= rows
             ? rows
             : std::min(rows, std::max(static_cast<int>(fitting) / kMaxWarps, 1) * kMaxWarps);
}

}  // namespace

void score_keys(const Stream& stream, Scratch scratch, const Scoring& scoring, Tensor out,
                bool packed) {
  if (scoring.rows.count == 0) return;
  const Card& device = stream.device();
  const IndexKeys& keys = scoring.keys;
  uint32_t* fragments = nullptr;
  const auto launch = [&](void (*kernel)(IndexerParams), int span_rows, int block_rows, Grid grid) {
    Plan plan{scoring.rows, span_rows, INT32_MAX, kTileKeys, static_cast<int>(grid.blocks.y)};
    plan.make(stream, scratch);
    stream.launch(kernel, grid, IndexerParams{scoring, plan, out, packed, block_rows, fragments});
  };
  if (keys.element == Element::kF32 || keys.width > kWidth || scoring.heads > kHeads) {
    return launch(score_plainly, 1, 1, {dim3(1, 16 * device.processors), kTileKeys});
  }

  fragments = scratch.take<uint32_t>(int64_t{scoring.rows.count} * kQueryWords * kLanes);
  make_fragments(stream, scoring, fragments);
  const int span_rows = std::min(scoring.rows.widest, kMaxWarps);
  const bool half = keys.element == Element::kF16;
  const int cluster = device.has_clusters && span_rows == kClusterRows && !half ? 2 : 1;
  const int block_rows =
      static_cast<int>(std::bit_ceil(static_cast<unsigned>(span_rows))) / cluster;
  const int threads = std::max(block_rows, kLeastWarps) * kLanes;
  const int shared_bytes = cluster > 1 ? KeyTiles<2>::shared_bytes(keys, threads)
                                       : KeyTiles<1>::shared_bytes(keys, threads);
  const int parts = std::max(resident_blocks(device, threads, shared_bytes) / cluster, 1);
  launch(cluster > 1 ? score_tiles<2, false>
         : half      ? score_tiles<1, true>
                     : score_tiles<1, false>,
         span_rows, block_rows, {dim3(cluster, parts), threads, shared_bytes, cluster});
}

int64_t scoring_scratch_bytes(int rows) {
  return int64_t{rows} * (4 * kQueryWords * kLanes + 8) + Scratch::kSlack;
}

int64_t selection_scratch_bytes(int rows, int most_keys) {
  constexpr int64_t kAmpleBytes = 136 << 20;
  return rows_at_once(rows, most_keys, kAmpleBytes) * selection_row_bytes(most_keys) +
         Scratch::kSlack;
}

void select_keys(const Stream& stream, Scratch scratch, const Scoring& scoring, int most_keys,
                 const Selection& out) {
  const int step = rows_at_once(scoring.rows.count, most_keys, scratch.left() - Scratch::kSlack);
  const Tensor scores =
      Tensor::contiguous(scratch.take<float>(int64_t{step} * most_keys), step, most_keys);
  const bool has_lists = scoring.within.block_keys > 0;
  Row* room = scratch.take<Row>(step);
  for (int first = 0; first < scoring.rows.count; first += step) {
    Rows rows = scoring.rows.slice(first, std::min(step, scoring.rows.count - first));
    const BlockLists within = scoring.within.from(first, rows.count);
    const IndexTensor positions = out.positions.slice_rows(first, rows.count);
    if (has_lists) rows = listed_rows(stream, rows, within, room);
    score_keys(stream, scratch,
               {scoring.keys, rows, scoring.heads, scoring.queries.from(first),
                scoring.weights.from(first), within},
               scores);
    top_k(stream, rows, scores,
          {positions, out.best_first, out.scores.from(first),
           out.best_blocks.from(first, rows.count)});
    if (has_lists) turn_into_positions(stream, within, positions);
  }
}

}  // namespace abyssal::cuda
