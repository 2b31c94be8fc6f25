#include "model/workspace.h"

#include <algorithm>

#include "core/error.h"
#include "model/mla.h"

namespace abyssal {

Workspace::Workspace(const ModelConfig& config, Backend& backend, Communicator& communicator,
                     int rows)
    : config_(config),
      backend_(backend),
      communicator_(communicator),
      rope_(config.rope),
      buckets_(backend.static_shapes().rows),
      // The last logits of a batch are then padded like any others.
      most_rows_(buckets_.empty() ? rows : round_up(rows, kLogitRows)),
      memory_(backend.allocate(Activations(config, most_rows_, nullptr).bytes)),
      activations_(config, most_rows_, memory_->data()) {
  if (buckets_.empty()) return;
  std::erase_if(buckets_, [&](int size) { return size >= most_rows_; });
  buckets_.push_back(most_rows_);
}

int Workspace::bucket(int rows) const {
  return buckets_.empty() || rows == 0 ? rows : *std::ranges::lower_bound(buckets_, rows);
}

void Workspace::upload_padded(const std::vector<int32_t>& indices, IndexTensor column) {
  padded_indices_ = indices;
  padded_indices_.resize(bucket(static_cast<int>(indices.size())));
  upload(backend_, padded_indices_, column);
}

void Workspace::prepare(const Batch& batch, std::optional<Run::Form> form) {
  require(batch.rows() <= activations_.stream.rows, "internal error: a batch of ", batch.rows(),
          " rows is over the capacity");
  batch_ = &batch;
  const int64_t rotary = config_.rope.width;
  angles_.resize(bucket(batch.rows()) * rotary);
  runs_.clear();
  for (int index = 0; const Segment& segment : batch.segments) {
    for (int i = 0; i < segment.rows; ++i) {
      rope_.angles(segment.cached + i, &angles_[(segment.first_row + i) * rotary]);
    }
    const Run::Form own = form.value_or(attention_form(config_, segment));
    if (runs_.empty() || runs_.back().form != own) {
      runs_.push_back({{index, 0}, segment.first_row, 0, own});
    }
    runs_.back().segments.count += 1;
    runs_.back().rows += segment.rows;
    ++index;
  }
  const Range held = config_.portion.of_width(config_.vocab_size);
  own_tokens_.clear();
  for (const Token token : batch.tokens)
    own_tokens_.push_back(held.contains(token) ? token - held.first : -1);
  upload_padded(own_tokens_, activations_.tokens);
  upload_padded(batch.output_rows, activations_.output_rows);
  upload(backend_, angles_, activations_.angles);
  backend_.prepare(batch);
  padded_rows_ = 0;
  if (buckets_.empty()) {
    pad_decode_step();
  } else {
    pad_to(bucket(batch.rows()));
  }
}

void Workspace::pad_decode_step() {
  const Batch& batch = *batch_;
  const auto decodes = [](const Segment& segment) { return segment.rows <= kMaxDecodeRows; };
  const bool regular = batch.output_rows.empty() || std::ssize(batch.output_rows) == batch.rows();
  if (!regular || !std::ranges::all_of(batch.segments, decodes)) return;
  if (const int rows = backend_.pad(); rows > 0) pad_to(rows);
}

// All rows of a padded pass take one form. Selection keeps all of a short sequence, so sparse
// attention serves every length.
void Workspace::pad_to(int rows) {
  Run::Form form = runs_.size() == 1 ? runs_[0].form : Run::Form::kAbsorbed;
  if (std::ranges::count(runs_, Run::Form::kSparse, &Run::form) > 0) form = Run::Form::kSparse;
  padded_rows_ = rows;
  runs_.assign(1, {pass().segments, 0, rows, form});
}

int Workspace::output_rows() const {
  const auto wanted = static_cast<int>(batch_->output_rows.size());
  return wanted > 0 && padded_rows_ > 0 && buckets_.empty() ? padded_rows_ : bucket(wanted);
}

void Workspace::embed(const Matrix& table, Tensor out) const {
  backend_.embed(table, activations_.tokens, out);
  communicator_.sum(out);
}

Pass Workspace::pass() const {
  const SegmentRange segments{0, static_cast<int>(batch_->segments.size())};
  return {backend_, communicator_, activations_, segments, runs_, activations_.angles};
}

}  // namespace abyssal
