// What a device computes. This is all that the layers of a model see of it.
#pragma once

#include <span>
#include <string_view>

#include "backend/batch.h"
#include "backend/expert_source.h"
#include "backend/holdings.h"
#include "core/tensor.h"

namespace abyssal {

// Each row's chosen experts and their weights, both [rows, experts per token].
struct Routing {
  IndexTensor experts;
  Tensor weights;
};

struct ExpertWork {
  Tensor x;  // [rows, hidden]
  Routing routing;
  std::span<const Mlp> routed;
  const Mlp* shared = nullptr;        // If set, every row takes it with weight one.
  const Buffer* directory = nullptr;  // What Device::list_experts() gave for `routed`.
  int first_expert = 0;  // The number of routed[0]. Choices outside `routed` add nothing.
  // If set, `routed` has only their layouts, and there may be up to Limits::streamed_rows rows.
  // The result has the same bits as from RAM.
  ExpertSource* on_disk = nullptr;
  // They are in RAM or on disk, beside a GPU. There may then be up to Limits::batch_rows() rows.
  bool is_offloaded = false;

  ExpertWork slice_rows(int first, int count) const {
    ExpertWork part = *this;
    part.x = x.slice_rows(first, count);
    part.routing = {routing.experts.slice_rows(first, count),
                    routing.weights.slice_rows(first, count)};
    return part;
  }

  // A chosen expert's index in `routed`, or -1.
  int index_of(int32_t expert) const {
    const int index = expert - first_expert;
    return index >= 0 && index < std::ssize(routed) ? index : -1;
  }

  // Calls visit(index in `routed`, row, weight). The routing must be in the host's RAM.
  template <typename Visit>
  void for_each_choice(const Visit& visit) const {
    const auto& [experts, weights] = routing;
    for (int row = 0; row < experts.rows; ++row) {
      for (int slot = 0; slot < experts.width; ++slot) {
        const int expert = index_of(experts.at(row)[slot]);
        if (expert >= 0) visit(expert, row, weights.at(row)[slot]);
      }
    }
  }
};

// An rms_norm that has yet to run, so that a device can fuse it with its neighbours.
struct Norm {
  Tensor x;
  Tensor weight;
  float epsilon = 0;
  Tensor out;          // It may be `x`.
  Tensor addend = {};  // If not empty, it is first added into `x`.

  Norm slice_rows(int first, int count) const {
    return {x.slice_rows(first, count), weight, epsilon, out.slice_rows(first, count),
            addend.width > 0 ? addend.slice_rows(first, count) : addend};
  }
};

// Queries or keys, [rows, heads, *], as their projection leaves them.
struct ProjectedHeads {
  Tensor x;
  Tensor norm = {};       // If not empty, an rms_norm's weights for a head's first so many columns.
  int first_rotated = 0;  // As many columns are rotated as there are angles.
};

// All that comes between a layer's projections and its attention.
struct Projected {
  ProjectedHeads queries = {};  // May be empty.
  ProjectedHeads keys;
  Tensor values = {};  // If empty, the keys are the whole record.
  Tensor angles;
  RopeLayout layout = RopeLayout::kInterleaved;
  float epsilon = 0;

  // The two parts of the records.
  Tensor first(const RecordSpec& spec) const { return keys.x.columns(0, spec.first_width); }
  Tensor second(const RecordSpec& spec) const {
    return values.width > 0 ? values : keys.x.columns(spec.first_width, spec.second_width);
  }
};

// A query in two parts, [rows, heads, *], that side by side are as wide as its key. The second part
// may be empty. Rows are those of the whole batch.
struct Queries {
  Tensor first;
  Tensor second;
  float scale = 1;  // Multiplies the scores.
  // If not empty, what select() gave: each row attends only to those positions. Not for
  // attend_expanded.
  IndexTensor selection = {};
  // If not empty, attend() writes here, [rows, heads, 2], each query's largest score and the
  // logarithm of its softmax's denominator.
  Tensor max_and_lse = {};
  // For attend_windowed: one row, with each head's score for a further key whose value is zero.
  Tensor sinks = {};
};

// The first of two levels of selection: for each row, the blocks of keys that later layers select
// within, in rising order. A row that sees no more blocks than that keeps all, and has no list.
struct Candidates {
  IndexTensor blocks;
  int block_keys = 0;      // Even with one block a single key, they hold as many as are selected.
  bool are_given = false;  // If not, they are to be chosen.
};

// What a branch's mix is made from. See StreamSpec.
struct StreamWeights {
  Tensor projection;  // [mix width, streams * hidden]
  Tensor scale;       // One row, with a number for each part of the mix.
  Tensor base;        // One row, as wide as the mix.
};

// The operations that a device may lack. It lists those that it has in its Capabilities, an
// attention kind lists those that it needs, and a model whose needs aren't met is refused at load.
namespace optional_operation {
constexpr std::string_view kLayerNorm = "layer_norm";
constexpr std::string_view kHadamard = "hadamard";
constexpr std::string_view kAttendExpanded = "attend_expanded";
constexpr std::string_view kSelect = "select";  // With write_index_keys(), and Queries::selection.
constexpr std::string_view kLinearInPart = "linear_in_part";
constexpr std::string_view kSample = "sample";  // Only where that beats a download of the logits.
// With attend_windowed(), and all caches that have a ratio, a window or pages of their own size.
constexpr std::string_view kCompress = "compress";
constexpr std::string_view kStreams = "weigh_streams";  // With read_streams() and write_streams().
constexpr std::string_view kRouteByToken = "route_by_token";   // With Scoring::kSqrtSoftplus.
constexpr std::string_view kClampedSwiglu = "clamped_swiglu";  // A finite Mlp::limit.
constexpr std::string_view kSelectInLevels = "select_in_levels";
constexpr std::string_view kRecall = "recall";
constexpr std::string_view kBidirectional = "bidirectional";  // RecordSpec::bidirectional.
}  // namespace optional_operation

// Operations run in the order they are called. They take float32 activations and sum in float32 or
// int32. A product with q4 or q8 weights first rounds its input to int8, with a scale for each 32
// values. Inputs and outputs may be the same tensor only where that is said. Those on a KV cache
// refer to the batch of the last Device::prepare().
class Operations {
 public:
  virtual ~Operations() = default;

  // out[i] = table[tokens[i]], or zeros for a negative token.
  virtual void embed(const Matrix& table, IndexTensor tokens, Tensor out) = 0;
  // out[i] = x[rows[i]].
  virtual void gather_rows(Tensor x, IndexTensor rows, Tensor out) = 0;
  // sum += factor * x.
  virtual void add(Tensor x, float factor, Tensor sum) = 0;
  // gate = silu(min(gate, limit)) * clamp(up, -limit, limit). A NaN stays one.
  virtual void silu_multiply(Tensor gate, Tensor up, float limit) = 0;
  // Each head of each row by itself; `weight` is one row. May work in place.
  virtual void rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) = 0;
  // Rotates every head in place. A row of `angles` holds its cosines, then its sines.
  virtual void rope(Tensor x, Tensor angles, RopeLayout layout) = 0;
  // out[row, head] = weight[head] x[row, head].
  virtual void linear(Tensor x, const Matrix& weight, Tensor out) = 0;
  // Ranks experts by score plus `bias` (one row, or empty) and weighs them by score alone. Ties go
  // to the lowest index. It may overwrite `logits`, which is [rows, experts].
  virtual void route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) = 0;

  // Stores the two parts, [rows, groups, *], of the record of every row of the batch that has one.
  virtual void write_cache(KvCache& cache, Tensor first, Tensor second) = 0;
  // Causal attention over the records as they are. `out` is [rows, heads, value width], and may be
  // `queries.first`. Unless the cache is float32, here and below, operands may be rounded to 16-bit
  // integers.
  virtual void attend(const KvCache& cache, SegmentRange segments, const Queries& queries,
                      Tensor out) = 0;

  // Fused operations. The first three only save launches, and are by default the plain ones.

  virtual void add_and_norm(const Norm& norm);
  // That, and then linear() of its result.
  virtual void norm_and_linear(const Norm& norm, const Matrix& weight, Tensor out);
  // Norms and rotates the queries and keys in place, and then does write_cache().
  virtual void rotate_and_cache(KvCache& cache, const Projected& heads);
  virtual void mlp(Tensor x, const Mlp& weights, Tensor out) = 0;
  // The weighted sum of each row's experts. No other operation may come between the two calls.
  virtual void begin_experts(const ExpertWork& work) = 0;
  virtual void finish_experts(const ExpertWork& work, Tensor out) = 0;
  // A hint, for experts on disk: the next work will probably be routed like this.
  virtual void guess_experts(const ExpertWork& work) = 0;

  // Optional operations.

  // As linear() with one head, for the outputs of these panels, which rise. The others get
  // kLeftOut.
  virtual void linear_in_part(Tensor x, const Matrix& weight, std::span<const int32_t> panels,
                              Tensor out) = 0;
  // In place. `weight` and `bias` are one row each.
  virtual void layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) = 0;
  // The orthonormal Walsh-Hadamard transform of every head, in place. If the width isn't a power of
  // two, it applies to runs of the largest one that divides it.
  virtual void hadamard(Tensor x) = 0;
  // Causal attention over latent records, where a head's key is [key_up latent | rotary key] and
  // its value is value_up latent.
  virtual void attend_expanded(const KvCache& cache, SegmentRange segments, const Queries& queries,
                               const Matrix& key_up, const Matrix& value_up, Tensor out) = 0;

  // Stores the indexer's key for every row of the batch that has one.
  virtual void write_index_keys(KvCache& cache, Tensor keys) = 0;
  // For each row, the `out.width` keys that it can see with the highest scores, in rising order.
  // Ties go to the lowest positions, and a row that has fewer leaves the rest of `out` alone. A
  // key's score is the sum over heads of head_weights[row][head] * max(0, queries[row, head] .
  // key), where q8 keys round the queries as q8 weights do.
  virtual void select(const KvCache& cache, SegmentRange segments, Tensor queries,
                      Tensor head_weights, IndexTensor out) = 0;
  // As select(), among the keys of the given candidates. Or among all, and it then chooses those:
  // the newest block, and the others whose best keys have the highest scores.
  virtual void select_in_levels(const KvCache& cache, SegmentRange segments, Tensor queries,
                                Tensor head_weights, const Candidates& candidates,
                                IndexTensor out) = 0;

  // Pools every m = bias.rows tokens into the row of `out` of the last of them, and zeroes the
  // other rows. A row of `inputs` is [values | gates], and each channel of the result is the
  // values' average under softmax(gates + bias[position % m]). If these are twice as wide as `out`,
  // groups overlap: their second halves are pooled with the first halves of the group before. It
  // reads earlier tokens' inputs from `cache`, and leaves there what later ones will need.
  virtual void compress(KvCache& cache, Tensor inputs, Tensor bias, Tensor out) = 0;
  // As attend(), with one softmax over the records in a row's window, those of `entries` that it
  // sees or has selected, and its sink. `entries` may be null, and has the window's kind of record.
  virtual void attend_windowed(const KvCache& window, const KvCache* entries, SegmentRange segments,
                               const Queries& queries, Tensor out) = 0;

  // In these four, `streams` is [rows, n, hidden], with no gaps within a row.
  //
  // With z = scale * (projection . rms_norm(the whole row)) + base, the mix's parts are
  // sigmoid(z) + epsilon, 2 sigmoid(z), and Sinkhorn's of the softmax of each row of z.
  virtual void weigh_streams(Tensor streams, const StreamWeights& weights, const StreamSpec& spec,
                             Tensor mix) = 0;
  // out = the sum over i of read[i] * streams[i].
  virtual void read_streams(Tensor streams, Tensor mix, Tensor out) = 0;
  // streams[j] = write[j] * branch + the sum over i of carry[i][j] * streams[i].
  virtual void write_streams(Tensor branch, Tensor mix, Tensor streams) = 0;
  // Engram's gate. `memory` is [rows, n + 1, hidden]: a key for each stream, and a value. With
  // d = the sum of rms_norm(streams[i]) * weights[i] * rms_norm(key i) / sqrt(hidden),
  // streams[i] += sigmoid(sign(d) sqrt(max(|d|, 1e-6))) * value.
  virtual void recall(Tensor memory, Tensor weights, float epsilon, Tensor streams) = 0;

  // As route(), but row i takes the experts table[tokens[i]].
  virtual void route_by_token(Tensor logits, IndexTensor table, IndexTensor tokens,
                              const RouterSpec& spec, const Routing& out) = 0;

  // A token for each row, on the host, or kNotDrawn if one of its logits is not finite.
  virtual void sample(Tensor logits, std::span<const SamplingParams> draws,
                      std::span<Token> tokens) = 0;
};

}  // namespace abyssal
