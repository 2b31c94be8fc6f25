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
      memory_(backend.allocate(Activations(config, rows, nullptr).bytes)),
      activations_(config, rows, memory_->data()) {}

void Workspace::prepare(const Batch& batch) {
  require(batch.rows() <= activations_.stream.rows, "internal error: a batch of ", batch.rows(),
          " rows is over the capacity");
  batch_ = &batch;
  const int64_t rotary = config_.rope.width;
  angles_.resize(batch.rows() * rotary);
  runs_.clear();
  for (int index = 0; const Segment& segment : batch.segments) {
    for (int i = 0; i < segment.rows; ++i) {
      rope_.angles(segment.cached + i, &angles_[(segment.first_row + i) * rotary]);
    }
    const Run::Form form = attention_form(config_, segment);
    if (runs_.empty() || runs_.back().form != form) {
      runs_.push_back({{index, 0}, segment.first_row, 0, form});
    }
    runs_.back().segments.count += 1;
    runs_.back().rows += segment.rows;
    ++index;
  }
  const Range held = config_.portion.of_width(config_.vocab_size);
  own_tokens_.clear();
  for (const Token token : batch.tokens)
    own_tokens_.push_back(held.contains(token) ? token - held.first : -1);
  upload(backend_, own_tokens_, activations_.tokens);
  upload(backend_, batch.output_rows, activations_.output_rows);
  upload(backend_, angles_, activations_.angles);
  backend_.prepare(batch);
  pad_decode_step();
}

// All rows of a replayed step take one form. Selection keeps all of a short sequence, so sparse
// attention serves every length.
void Workspace::pad_decode_step() {
  const Batch& batch = *batch_;
  const auto decodes = [](const Segment& segment) { return segment.rows <= kMaxDecodeRows; };
  const bool regular = batch.output_rows.empty() || std::ssize(batch.output_rows) == batch.rows();
  padded_rows_ = regular && std::ranges::all_of(batch.segments, decodes) ? backend_.pad() : 0;
  if (padded_rows_ == 0) return;
  const bool sparse = std::ranges::count(runs_, Run::Form::kSparse, &Run::form) > 0;
  runs_.assign(
      1, {pass().segments, 0, padded_rows_, sparse ? Run::Form::kSparse : Run::Form::kAbsorbed});
}

int Workspace::output_rows() const {
  const auto wanted = static_cast<int>(batch_->output_rows.size());
  return wanted > 0 && padded_rows_ > 0 ? padded_rows_ : wanted;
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
