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

// Each run of a padded pass spans all its rows. Selection keeps all of a short sequence, so sparse
// attention serves every length. An absorbed run spoils the others' rows, and so may only come
// first.
void Workspace::pad_to(int rows) {
  using enum Run::Form;
  padded_rows_ = rows;
  const SegmentRange all = pass().segments;
  const bool sparse = std::ranges::count(runs_, kSparse, &Run::form) > 0;
  const bool expands = !sparse && std::ranges::max(runs_, {}, &Run::rows).form == kExpanded;
  const int leading = !expands                     ? all.count
                      : runs_[0].form == kAbsorbed ? runs_[0].segments.count
                                                   : 0;
  runs_.clear();
  if (leading > 0) runs_.push_back({{0, leading}, 0, rows, sparse ? kSparse : kAbsorbed});
  if (expands) runs_.push_back({{leading, all.count - leading}, 0, rows, kExpanded});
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
