// The seam between the model and the hardware.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backend/batch.h"
#include "backend/specs.h"
#include "core/tensor.h"
#include "formats/packed_matrix.h"
#include "parallel/communicator.h"

namespace abyssal {

class Job;

// Things that a back end holds in its own memory and layout. Only their maker may be given them.

class Buffer {
 public:
  virtual ~Buffer() = default;
  virtual void* data() const = 0;
};

class Matrix {
 public:
  virtual ~Matrix() = default;
  virtual const MatrixLayout& layout() const = 0;
};

class Cache {
 public:
  virtual ~Cache() = default;
};

// down(silu(gate x) * up x).
struct Mlp {
  std::unique_ptr<Matrix> gate;
  std::unique_ptr<Matrix> up;
  std::unique_ptr<Matrix> down;
};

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
  const Buffer* directory = nullptr;  // What list_experts() gave for `routed`.
  int first_expert = 0;  // The number of routed[0]. Choices outside `routed` add nothing.

  // A chosen expert's index in `routed`, or -1.
  int index_of(int32_t expert) const {
    const int index = expert - first_expert;
    return index >= 0 && index < std::ssize(routed) ? index : -1;
  }
};

// Where routed experts are kept and run.
class ExpertRunner {
 public:
  virtual ~ExpertRunner() = default;

  // The result may point into `matrix`, whose bytes must then outlive it.
  virtual std::unique_ptr<Matrix> load(const PackedMatrix& matrix) = 0;
  // What a device needs to find a layer's experts by their numbers, if anything.
  virtual std::unique_ptr<Buffer> list_experts(std::span<const Mlp> /*experts*/) { return {}; }
  virtual void reserve(const Limits& limits) = 0;

  // The weighted sum of each row's experts. Between the two calls others are free to work, and this
  // one takes no operation.
  virtual void begin_experts(const ExpertWork& work) = 0;
  virtual void finish_experts(const ExpertWork& work, Tensor out) = 0;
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
  Tensor statistics = {};
};

// Operations run in the order they are called. They take float32 activations and sum in float32 or
// int32. A product with q4 or q8 weights first rounds its input to int8, with a scale for each 32
// values. Inputs and outputs may be the same tensor only where that is said.
class Backend : public ExpertRunner {
 public:
  virtual std::string name() const = 0;
  virtual Rounding rounding() const { return {}; }

  // Memory. Not for use inside a forward pass.

  // The free bytes of a device with memory of its own. It copies what it loads.
  virtual std::optional<int64_t> own_memory() const { return {}; }
  virtual std::unique_ptr<Buffer> allocate(int64_t bytes) = 0;  // Zeros.
  virtual void upload(std::span<const std::byte> host, void* device) = 0;
  virtual void download(const void* device, std::span<std::byte> host) = 0;
  virtual std::unique_ptr<Cache> make_cache(const CacheSpec& spec, int pages) = 0;
  virtual int64_t cache_bytes_per_token(const CacheSpec& spec) const = 0;
  virtual int64_t scratch_bytes(const Limits& limits) const = 0;
  // For a matrix whose results are ranked, and so must stay float32 whatever its format.
  virtual std::unique_ptr<Matrix> load_precise(const PackedMatrix& matrix) { return load(matrix); }
  virtual bool can_multiply(WeightFormat format) const { return is_rounded_to(format); }
  virtual bool can_offload() const { return true; }
  // Runs experts on a CPU's back end, for this one's tensors. It must not outlive this one.
  virtual std::unique_ptr<ExpertRunner> offload_to(std::unique_ptr<Backend> host) { return host; }
  // Joins this one to the other ranks' back ends. The result must outlive neither it nor the job.
  virtual std::unique_ptr<Communicator> connect(Job& job) = 0;

  // Takes in the positions and page tables that the cache operations below refer to. The batch must
  // stay as it is until the last of them has run.
  virtual void prepare(const Batch& batch) = 0;
  // A back end that replays passes extends the prepared batch to one of a few sizes, with rows that
  // belong to no sequence, and returns that size. Others return 0.
  virtual int pad() { return 0; }
  // Runs a pass over the padded batch, or repeats the operations of an earlier one that had the
  // same key and size. So those must depend on nothing else, and span all segments.
  virtual void replay(int /*key*/, const std::function<void()>& pass) { pass(); }
  // If it has rows, tensors go on past the prepared batch with rows that belong to no sequence.
  virtual StaticShapes static_shapes() const { return {}; }
  // While this is on, operations on the cache also try every shape that other batches could need.
  virtual void set_warming(bool /*on*/) {}
  // Waits for all operations so far, as download() does.
  virtual void synchronize() {}

  // Plain operations.

  // out[i] = table[tokens[i]], or zeros for a negative token.
  virtual void embed(const Matrix& table, IndexTensor tokens, Tensor out) = 0;
  // out[i] = x[rows[i]].
  virtual void gather_rows(Tensor x, IndexTensor rows, Tensor out) = 0;
  // sum += factor * x.
  virtual void add(Tensor x, float factor, Tensor sum) = 0;
  // gate = silu(gate) * up.
  virtual void silu_multiply(Tensor gate, Tensor up) = 0;
  // Each head of each row by itself; `weight` is one row. May work in place.
  virtual void rms_norm(Tensor x, Tensor weight, float epsilon, Tensor out) = 0;
  // In place. `weight` and `bias` are one row each.
  virtual void layer_norm(Tensor x, Tensor weight, Tensor bias, float epsilon) = 0;
  // The orthonormal Walsh-Hadamard transform of every head, in place. If the width isn't a power of
  // two, it applies to runs of the largest one that divides it.
  virtual void hadamard(Tensor x) = 0;
  // Rotates every head in place. A row of `angles` holds its cosines, then its sines.
  virtual void rope(Tensor x, Tensor angles, RopeLayout layout) = 0;
  // out[row, head] = weight[head] x[row, head].
  virtual void linear(Tensor x, const Matrix& weight, Tensor out) = 0;
  // Ranks experts by score plus `bias` (one row, or empty) and weighs them by score alone. Ties go
  // to the lowest index. It may overwrite `logits`, which is [rows, experts].
  virtual void route(Tensor logits, Tensor bias, const RouterSpec& spec, const Routing& out) = 0;

  // Stores the two parts, [rows, groups, *], of the record of every row of the batch.
  virtual void write_cache(Cache& cache, Tensor first, Tensor second) = 0;
  // Causal attention over the records as they are. `out` is [rows, heads, value width], and may be
  // `queries.first`. With a q8 cache, here and below, operands may be rounded to 16-bit integers.
  virtual void attend(const Cache& cache, SegmentRange segments, const Queries& queries,
                      Tensor out) = 0;
  // Causal attention over latent records, where a head's key is [key_up latent | rotary key] and
  // its value is value_up latent.
  virtual void attend_expanded(const Cache& cache, SegmentRange segments, const Queries& queries,
                               const Matrix& key_up, const Matrix& value_up, Tensor out) = 0;

  // Stores the indexer's key for every row of the batch.
  virtual void write_index_keys(Cache& cache, Tensor keys) = 0;
  // For each row, the `out.width` positions up to its own with the highest scores, in rising order.
  // Ties go to the lowest positions, and a row that has fewer leaves the rest of `out` alone. A
  // key's score is the sum over heads of head_weights[row][head] * max(0, queries[row, head] .
  // key), where q8 keys round the queries as q8 weights do.
  virtual void select(const Cache& cache, SegmentRange segments, Tensor queries,
                      Tensor head_weights, IndexTensor out) = 0;

  // Fused operations. Their defaults are made of the plain ones, and are slow: they allocate and
  // read back.

  virtual void mlp(Tensor x, const Mlp& weights, Tensor out);
  void begin_experts(const ExpertWork& work) override;
  void finish_experts(const ExpertWork& work, Tensor out) override;

  // Whether sample() is quicker than a download of the logits.
  virtual bool samples() const { return false; }
  // A token for each row, on the host, or kNotDrawn if one of its logits is not finite.
  virtual void sample(Tensor logits, std::span<const Draw> draws, std::span<Token> tokens);
};

// A contiguous tensor together with its memory.
template <typename T>
class Owned {
 public:
  Owned() = default;
  Owned(Backend& backend, int rows, int width)
      : buffer_(backend.allocate(int64_t{rows} * width * sizeof(T))),
        view_(View<T>::contiguous(static_cast<T*>(buffer_->data()), rows, width)) {}

  View<T> view() const { return view_; }
  View<T> first_rows(int count) const { return view_.first_rows(count); }

 private:
  std::unique_ptr<Buffer> buffer_;
  View<T> view_;
};

// The contents of a contiguous tensor.
template <typename T>
std::vector<T> download(Backend& backend, View<T> tensor) {
  std::vector<T> host(tensor.rows * tensor.row_stride);
  backend.download(tensor.data, std::as_writable_bytes(std::span(host)));
  return host;
}

// Fills the start of a contiguous tensor.
template <typename T>
void upload(Backend& backend, const std::vector<T>& host, View<T> tensor) {
  backend.upload(std::as_bytes(std::span(host)), tensor.data);
}

}  // namespace abyssal
