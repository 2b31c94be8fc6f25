#pragma once

#include "model/attention/kind.h"
#include "model/paging.h"

namespace abyssal {

enum class PassKind : uint8_t {
  kModel,
  kDraft,
  kDraftKv,     // Only fills the draft layer's KV caches.
  kDraftBlock,  // DSpark's, whose every segment is a block.
  kRandomKv,  // Fills the model's with random records, as a benchmark's stand-in for a long prompt.
};

// Stands between the layers and the device, as a profiler does. No pass is then replayed.
class Instrument : public Operations, public Communicator {
 public:
  virtual void watch(const Batch& batch) = 0;  // As Device::prepare().
};

// The fixed buffers of a forward pass, and the batch that they are prepared for. The model and its
// draft layer take turns in one.
class Workspace {
 public:
  Workspace(ModelConfig config, const Placement& placement, const Capacity& capacity);
  Workspace(Workspace&&) = delete;

  // The batch must outlive the pass. `variant` overrides attention's own choice.
  void prepare(const Batch& batch, std::optional<int> variant = {});
  // Fills the start of a column of indices, with zeros up to a static shape.
  void upload_padded(const std::vector<int32_t>& indices, IndexTensor column);

  // The static shapes, if the device has any.
  const std::vector<int>& buckets() const { return buckets_; }
  // The least of them that holds so many rows, or without any, `rows`.
  int bucket(int rows) const;

  const ModelConfig& config() const { return config_; }
  Device& device() const { return device_; }
  const Activations& activations() const { return activations_; }
  AttentionWorkspace& attention() const { return *attention_; }
  const Batch& batch() const { return *batch_; }
  Pass pass() const;
  // The batch's rows of a table that the ranks share out by tokens. `out` must be contiguous,
  // and if it is the stream, each of several gets the row.
  void embed(const Matrix& table, Tensor out) const;

  // Both count any padding. Its tokens and indices are left from earlier batches, so are in range.
  int rows() const { return padded_rows_ > 0 ? padded_rows_ : batch_->rows(); }
  int output_rows() const;
  bool is_padded() const { return padded_rows_ > 0; }
  int chunk_rows() const { return arena_.rows(); }

  // Calls body(pass, first row, rows), with the KV caches and attention ready for those rows. That
  // is once, unless the batch is long: its chunks then take turns in attention's scratch.
  template <typename Body>
  void for_each_chunk(const Body& body) {
    if (chunks_.empty()) return body(pass(), 0, rows());
    for (int first = 0; const Batch& chunk : chunks_) {
      turn_to(chunk, first);
      Pass own = pass();
      own.segments.count = static_cast<int>(chunk.segments.size());
      body(own, first, chunk.rows());
      first += chunk.rows();
    }
  }

  void instrument(Instrument* instrument) { instrument_ = instrument; }  // Null: none.

  // Calls body(), or for a padded batch lets the device replay what that did before.
  template <typename Body>
  void run(PassKind kind, const Body& body) {
    if (padded_rows_ == 0 || instrument_ != nullptr) return body();
    device_.run_graph(graph_key(kind), std::cref(body));
  }

 private:
  void upload_token_ids();
  void cut_into_chunks();
  void turn_to(const Batch& chunk, int first_row, std::optional<int> variant = {});
  int pad() const;
  int graph_key(PassKind kind) const;

  ModelConfig config_;
  Device& device_;
  Communicator alone_;
  Communicator& communicator_;
  Instrument* instrument_ = nullptr;
  std::vector<int> buckets_;
  int most_rows_;
  std::unique_ptr<Buffer> memory_;
  Arena arena_;
  Activations activations_;
  std::unique_ptr<AttentionWorkspace> attention_;

  const Batch* batch_ = nullptr;
  std::vector<Batch> chunks_;  // Empty unless it is long.
  int padded_rows_ = 0;        // 0: the batch runs as it is.
  std::vector<Token> staged_tokens_;
  std::vector<int32_t> padded_indices_;
};

}  // namespace abyssal
