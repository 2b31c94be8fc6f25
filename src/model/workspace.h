#pragma once

#include "model/block.h"
#include "model/rope.h"

namespace abyssal {

// The fixed buffers of a forward pass, and the batch that they are prepared for. The model and its
// draft layer take turns in one.
class Workspace {
 public:
  Workspace(const ModelConfig& config, Backend& backend, Communicator& communicator, int rows);

  // The batch must outlive the pass. `form` overrides the choice of attention.
  void prepare(const Batch& batch, std::optional<Run::Form> form = {});
  // Fills the start of a column of indices, with zeros up to a static shape.
  void upload_padded(const std::vector<int32_t>& indices, IndexTensor column);

  // The static shapes, if the back end has any.
  const std::vector<int>& buckets() const { return buckets_; }
  // The least of them that holds so many rows, or without any, `rows`.
  int bucket(int rows) const;

  const ModelConfig& config() const { return config_; }
  Backend& backend() const { return backend_; }
  const Activations& activations() const { return activations_; }
  const Batch& batch() const { return *batch_; }
  Pass pass() const;
  // The batch's rows of a table that the ranks share out by tokens. `out` must be contiguous.
  void embed(const Matrix& table, Tensor out) const;

  // Both count any padding. Its tokens and indices are left from earlier batches, so are in range.
  int rows() const { return padded_rows_ > 0 ? padded_rows_ : batch_->rows(); }
  int output_rows() const;

  enum class Errand : uint8_t { kModel, kDraft, kDraftCaches };

  // Calls body(), or for a decode step lets the back end replay what that did before.
  template <typename Body>
  void run(Errand errand, const Body& body) {
    if (padded_rows_ == 0) return body();
    const bool sparse = runs_[0].form == Run::Form::kSparse;
    backend_.replay(4 * static_cast<int>(errand) + (sparse ? 2 : 0) + (output_rows() > 0 ? 1 : 0),
                    std::cref(body));
  }

 private:
  void pad_decode_step();
  void pad_to(int rows);

  ModelConfig config_;
  Backend& backend_;
  Communicator& communicator_;
  Rope rope_;
  std::vector<int> buckets_;
  int most_rows_;
  std::unique_ptr<Buffer> memory_;
  Activations activations_;

  const Batch* batch_ = nullptr;
  int padded_rows_ = 0;  // 0: the batch runs as it is.
  std::vector<Run> runs_;
  std::vector<Token> own_tokens_;
  std::vector<int32_t> padded_indices_;
  std::vector<float> angles_;
};

}  // namespace abyssal
