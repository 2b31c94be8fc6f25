// Flash attention on the tensor cores, split over keys by a plan.
//
// A span's queries, which are its rows times a group's heads, go 16 to a team of warps and stay in
// registers. One tile in shared memory is both keys and values. The 16 x 512 sums of MLA are too
// many for one warp, so each of a team takes a quarter of the columns, of the keys as of the
// values, and the four add their shares of the scores through shared memory.
#include "backend/batch.h"
#include "backend/cuda/kernels/record_tiles.h"

namespace abyssal::cuda {
namespace {

constexpr int kTeamQueries = 16;
constexpr int kMaxWarps = 8;
constexpr int kLeastWarps = 4;  // Those without queries still fetch.
constexpr int kMaxWarpValues = 128;
constexpr int kKeyRuns = kAttendedKeys / 8;
constexpr int kMaxWaves = 4;

// The widest key, value and record that a kernel takes.
template <int kKey_, int kValue_, int kRecord_, bool kHalf_ = false>
struct Shape {
  static constexpr int kKey = kKey_;
  static constexpr int kValue = kValue_;
  static constexpr int kRecord = kRecord_;
  static constexpr bool kHalf = kHalf_;
  static constexpr int kTeam = ceil_div(kValue, kMaxWarpValues);
  static constexpr int kKeySteps = kKey / kTeam / 16;
  static constexpr int kValueRuns = kValue / kTeam / 8;
  using Tiles = RecordTiles<kRecord, kHalf>;
};

struct AttentionParams {
  Attention problem;
  Plan plan;
  int block_queries;
  int blocks_per_group;
  // For each block of the grid, the sums and the softmax of the two spans that it may share.
  float* partials;

  __device__ int heads_per_group() const { return problem.heads / problem.cache.spec.groups; }
  __device__ int group() const { return static_cast<int>(blockIdx.x) / blocks_per_group; }

  struct Query {
    int row;  // Negative if the span has too few.
    int head;
  };

  __device__ Query query(const Span& span, int in_block) const {
    const int index = static_cast<int>(blockIdx.x) % blocks_per_group * block_queries + in_block;
    const int member = index / heads_per_group();
    return {member < span.rows ? span.first_row + member : -1,
            group() * heads_per_group() + index % heads_per_group()};
  }

  // [softmax | sums].
  __device__ float* partial(const Piece& piece, int part, int in_block) const {
    const int64_t place = (2 * part + (part == piece.first_part ? 1 : 0)) * gridDim.x + blockIdx.x;
    return partials + (place * block_queries + in_block) * (2 + problem.out.width);
  }
};

// One warp's share of 16 queries. A lane has two of them, `half` 0 and 1.
template <typename Shape>
class Warp {
 public:
  __device__ Warp(const AttentionParams& params, const Span& span) : params_(params) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const auto [row, head] = params.query(span, in_block(half));
      keys_[half] = row < 0 ? 0 : params.plan.keys_of(row);
#pragma unroll
      for (int run = 0; run < 2 * Shape::kKeySteps; ++run) {
        const int column = member() * Shape::kKeySteps * 16 + 8 * run + 2 * (lane() % 4);
        queries_[run / 2][run % 2 * 2 + half] =
            row < 0 ? 0 : query_pair(params.problem, row, head, column);
      }
    }
  }

  using Scores = float[kKeyRuns][4];

  // Over this warp's columns only.
  __device__ void score(const std::byte* tile, Scores& scores) const {
    const std::byte* own = tile + ((lane() / 16 * 8 + lane() % 8) * Shape::Tiles::kRowBytes +
                                   member() * Shape::kKeySteps * 32 + lane() / 8 % 2 * 16);
#pragma unroll
    for (int step = 0; step < Shape::kKeySteps; ++step) {
#pragma unroll
      for (int run = 0; run < kKeyRuns; run += 2) {
        uint32_t keys[4];
        ptx::load_matrices(keys, own + (8 * run * Shape::Tiles::kRowBytes + 32 * step));
        ptx::mma<Shape::kHalf>(scores[run], queries_[step], keys[0], keys[1]);
        ptx::mma<Shape::kHalf>(scores[run + 1], queries_[step], keys[2], keys[3]);
      }
    }
  }

  // Turns scores into weights.
  __device__ void weigh(Scores& scores, int first_key, uint32_t present) {
    const float scale = params_.problem.scale * kLog2E;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int visible = min(max(keys_[half] - first_key, 0), kAttendedKeys);
      const uint32_t seen =
          (present & static_cast<uint32_t>((uint64_t{1} << visible) - 1)) >> 2 * (lane() % 4);
      float largest = -INFINITY;
#pragma unroll
      for (int i = 0; i < 2 * kKeyRuns; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = (seen >> (i / 2 * 8 + i % 2) & 1) != 0 ? score * scale : -INFINITY;
        largest = fmaxf(largest, score);
      }
      const float factor = softmax_[half].raise_to(warp_reduce<4>(largest, Largest()));
#pragma unroll
      for (int i = 0; i < 2 * kKeyRuns; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        score = softmax_[half].weight_of(score);
        softmax_[half].total += score;  // Only this lane's share, until the end.
      }
#pragma unroll
      for (int i = 0; i < 2 * Shape::kValueRuns; ++i) sums_[i / 2][2 * half + i % 2] *= factor;
    }
  }

  __device__ void add_values(const std::byte* tile, const Scores& weights) {
    const int first_column = params_.problem.cache.spec.value_offset() + first_value();
    const std::byte* own =
        tile + (lane() % 16 * Shape::Tiles::kRowBytes + 2 * first_column + lane() / 16 * 16);
#pragma unroll
    for (int run = 0; run < kKeyRuns; run += 2) {
      uint32_t rounded[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float* pair = &weights[run + i / 2][i % 2 * 2];
        rounded[i] = ptx::pack<Shape::kHalf>(pair[0], pair[1]);
      }
#pragma unroll
      for (int out = 0; out < Shape::kValueRuns; out += 2) {
        uint32_t values[4];
        ptx::load_matrices_transposed(values, own + (8 * run * Shape::Tiles::kRowBytes + 16 * out));
        ptx::mma<Shape::kHalf>(sums_[out], rounded, values[0], values[1]);
        ptx::mma<Shape::kHalf>(sums_[out + 1], rounded, values[2], values[3]);
      }
    }
  }

  __device__ void store(const Piece& piece) {
    const Attention& problem = params_.problem;
    const bool leads = member() == 0 && lane() % 4 == 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      Softmax& softmax = softmax_[half];
      softmax.total = warp_reduce<4>(softmax.total, Sum());
      const auto [row, head] = params_.query(piece.span, in_block(half));
      if (row < 0) continue;
      float factor = 1;
      void* out = nullptr;
      Element element = Element::kF32;
      if (piece.first_part == piece.last_part) {
        factor = softmax.finish(problem, row, head, leads);
        element = problem.out.element;
        out = static_cast<std::byte*>(problem.out.data) +
              problem.out.index(row, head, 0) * bytes_of(element);
      } else {
        float* partial = params_.partial(piece, static_cast<int>(blockIdx.y), in_block(half));
        if (leads) as<Softmax>(partial) = softmax;
        out = partial + 2;
      }
#pragma unroll
      for (int run = 0; run < Shape::kValueRuns; ++run) {
        const int column = first_value() + 8 * run + 2 * (lane() % 4);
        if (column >= problem.out.width) continue;
        const float first = sums_[run][2 * half] * factor;
        const float second = sums_[run][2 * half + 1] * factor;
        if (element == Element::kF32) {
          static_cast<float*>(out)[column] = first;
          static_cast<float*>(out)[column + 1] = second;
        } else {
          static_cast<uint32_t*>(out)[column / 2] =
              element == Element::kF16 ? ptx::pack<true>(first, second) : ptx::pack(first, second);
        }
      }
    }
  }

  __device__ static int first_query() { return warp() / Shape::kTeam * kTeamQueries; }

 private:
  __device__ static int member() { return warp() % Shape::kTeam; }
  __device__ static int in_block(int half) { return first_query() + lane() / 4 + 8 * half; }
  __device__ static int first_value() { return member() * Shape::kValueRuns * 8; }

  __device__ static uint32_t query_pair(const Attention& problem, int row, int head, int column) {
    const bool later = column >= problem.first.width;
    const Operand& part = later ? problem.second : problem.first;
    if (later) column -= problem.first.width;
    if (column >= part.width) return 0;
    const int64_t index = part.index(row, head, column);
    if (part.element != Element::kF32) return static_cast<const uint32_t*>(part.data)[index / 2];
    const float* pair = static_cast<const float*>(part.data) + index;
    return ptx::pack<Shape::kHalf>(pair[0], pair[1]);
  }

  const AttentionParams& params_;
  uint32_t queries_[Shape::kKeySteps][4];
  int keys_[2];
  Softmax softmax_[2];
  float sums_[Shape::kValueRuns][4] = {};
};

// For the whole block. Each warp adds in the same order, so a team's softmaxes agree to the bit.
template <int kTeam>
__device__ void add_across_team(float (&scores)[kKeyRuns][4], float4* exchange, bool busy) {
  const auto place = [&](int of_warp, int run) -> float4& {
    return exchange[(of_warp * kKeyRuns + run) * kLanes + lane()];
  };
#pragma unroll
  for (int run = 0; run < kKeyRuns; ++run) {
    if (busy) place(warp(), run) = {scores[run][0], scores[run][1], scores[run][2], scores[run][3]};
  }
  __syncthreads();
  if (!busy) return;
#pragma unroll
  for (int run = 0; run < kKeyRuns; ++run) {
    float4 sum = place(warp() / kTeam * kTeam, run);
#pragma unroll
    for (int other = 1; other < kTeam; ++other) {
      const float4 term = place(warp() / kTeam * kTeam + other, run);
      sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
    }
    scores[run][0] = sum.x;
    scores[run][1] = sum.y;
    scores[run][2] = sum.z;
    scores[run][3] = sum.w;
  }
}

// The grid is [groups * blocks_per_group, parts], so blocks that read the same keys run together.
template <typename Shape>
__global__ void __launch_bounds__(kMaxWarps* kLanes, 1)
    attend_tiles(const __grid_constant__ AttentionParams params) {
  std::byte* memory = ptx::shared_memory();
  auto* exchange = &as<float4>(memory + Shape::Tiles::shared_bytes(params.problem.cache));
  params.plan.for_each_piece(static_cast<int>(blockIdx.y), [&](const Piece& piece) {
    if (params.query(piece.span, 0).row < 0) return;
    const bool busy = params.query(piece.span, Warp<Shape>::first_query()).row >= 0;
    __syncthreads();
    typename Shape::Tiles tiles(params.problem, piece, params.group(), memory);
    Warp<Shape> own(params, piece.span);
    for (int index = piece.first_tile; index < piece.end_tile; ++index) {
      const auto [tile, present] = tiles.next(index + 1 == piece.end_tile);
      float scores[kKeyRuns][4] = {};
      if (busy) own.score(tile, scores);
      if constexpr (Shape::kTeam > 1) add_across_team<Shape::kTeam>(scores, exchange, busy);
      if (!busy) continue;
      own.weigh(scores, index * kAttendedKeys, present);
      own.add_values(tile, scores);
    }
    if (busy) own.store(piece);
  });
}

// The same grid, times a block's queries. A shared span is merged by the last of its parts.
__global__ void attend_merge(const __grid_constant__ AttentionParams params) {
  const auto part = static_cast<int>(blockIdx.y);
  const auto in_block = static_cast<int>(blockIdx.z);
  const auto merge = [&](const Piece& piece) {
    const auto [row, head] = params.query(piece.span, in_block);
    if (piece.first_part == part || piece.last_part != part || row < 0) return;
    Softmax whole;
    for (int other = piece.first_part + lane(); other <= part; other += kLanes)
      whole.largest = fmaxf(whole.largest, params.partial(piece, other, in_block)[0]);
    whole.largest = warp_reduce(whole.largest, Largest());
    for (int column = 2 * thread(); column < params.problem.out.width; column += 2 * threads()) {
      float2 sum{};
      whole.total = 0;
#pragma unroll 8
      for (int other = piece.first_part; other <= part; ++other) {
        const float* partial = params.partial(piece, other, in_block);
        const float weight = whole.weight_of(partial[0]);
        const float2 term = as<float2>(partial + 2 + column);
        whole.total = fmaf(partial[1], weight, whole.total);
        sum = {fmaf(term.x, weight, sum.x), fmaf(term.y, weight, sum.y)};
      }
      const float factor = whole.finish(params.problem, row, head, column == 0);
      params.problem.out.set(row, head, column, sum.x * factor);
      params.problem.out.set(row, head, column + 1, sum.y * factor);
    }
  };
  params.plan.for_each_piece(part, merge, 1);
}

template <typename Shape>
bool fits(const Attention& problem) {
  const RecordSpec& spec = problem.cache.spec;
  const bool half = spec.format == CacheFormat::kF16 || problem.first.element == Element::kF16;
  return spec.format != CacheFormat::kF32 && half == Shape::kHalf && spec.first_width % 8 == 0 &&
         spec.second_width % 8 == 0 && problem.first.width % 2 == 0 &&
         spec.key_width() <= Shape::kKey && spec.value_width() <= Shape::kValue &&
         spec.value_offset() + Shape::kValue <= Shape::kRecord;
}

template <typename Shape>
bool try_shape(const Stream& stream, Scratch scratch, const Attention& problem) {
  if (!fits<Shape>(problem)) return false;
  const int groups = problem.cache.spec.groups;
  const int heads = problem.heads / groups;
  const int most_queries = kMaxWarps / Shape::kTeam * kTeamQueries;
  const bool rows_share_keys = problem.selection.width == 0 && problem.window.width == 0;
  const int widest = rows_share_keys ? problem.rows.widest : 1;
  const int span_rows = widest <= kMaxDecodeRows ? widest : std::max(most_queries / heads, 1);
  const int teams = ceil_div(std::min(span_rows * heads, most_queries), kTeamQueries);
  const int threads = std::max(teams * Shape::kTeam, kLeastWarps) * kLanes;
  const int block_queries = threads / kLanes / Shape::kTeam * kTeamQueries;
  const int blocks_per_group = ceil_div(span_rows * heads, block_queries);
  const int shared_bytes = Shape::Tiles::shared_bytes(problem.cache) +
                           (Shape::kTeam > 1 ? threads * kKeyRuns * int{sizeof(float4)} : 0);

  // One wave of blocks, unless that would leave much of the device idle.
  const int across = groups * blocks_per_group;
  const int resident = resident_blocks(stream.device(), threads, shared_bytes);
  const int waves = resident % across * 8 > resident ? kMaxWaves : 1;
  const int parts = std::max(waves * resident / across, 1);
  Plan plan{problem.rows,  span_rows, problem.most_cache_keys(),
            kAttendedKeys, parts,     problem.window_keys()};
  plan.make(stream, scratch, problem.plans);
  const int64_t shared_queries = parts > 1 ? int64_t{2} * parts * across * block_queries : 0;
  const AttentionParams params{problem, plan, block_queries, blocks_per_group,
                               scratch.take<float>(shared_queries * (2 + problem.out.width))};
  stream.launch(attend_tiles<Shape>, {dim3(across, parts), threads, shared_bytes}, params);
  if (parts > 1) {
    stream.launch(attend_merge,
                  {dim3(across, parts, block_queries), threads_for(problem.out.width / 2)}, params);
  }
  return true;
}

template <typename... Shapes>
bool try_shapes(const Stream& stream, Scratch scratch, const Attention& problem) {
  return (try_shape<Shapes>(stream, scratch, problem) || ...);
}

}  // namespace

int64_t attention_scratch_bytes(const Card& device, int rows) {
  const int64_t warps = int64_t{kMaxWaves} * device.processors * kMaxWarps;
  return 2 * warps * kTeamQueries * (2 + kMaxWarpValues) * 4 + 8 * int64_t{rows} + Scratch::kSlack;
}

void attend(const Stream& stream, Scratch scratch, const Attention& attention) {
  if (attention.rows.count == 0) return;
  // GQA twice, expanded MLA of DeepSeek and of GLM, and absorbed MLA or V4 in both types.
  if (!try_shapes<Shape<64, 64, 128>, Shape<128, 128, 256>, Shape<192, 128, 320>,
                  Shape<256, 256, 512>, Shape<576, 512, 576>, Shape<576, 512, 576, true>>(
          stream, scratch, attention)) {
    attend_plainly(stream, attention);
  }
}

}  // namespace abyssal::cuda
