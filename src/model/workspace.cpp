#include "model/workspace.h"

#include <algorithm>
#include <numeric>

#include "core/error.h"

namespace abyssal {

Workspace::Workspace(ModelConfig config, const Placement& placement, const Capacity& capacity)
    : config_(std::move(config)),
      device_(placement.device),
      communicator_(placement.communicator != nullptr ? *placement.communicator : alone_),
      buckets_(device_.capabilities().static_shapes.rows),
      // The last logits of a batch are then padded like any others.
      most_rows_(buckets_.empty() ? capacity.rows : round_up(capacity.rows, kLogitRows)),
      memory_(device_.allocate(
          activation_bytes(config_, most_rows_, std::max(most_rows_, capacity.batch_rows())))),
      arena_(most_rows_, std::max(most_rows_, capacity.batch_rows()), memory_->data()),
      activations_(config_, arena_),
      attention_(config_.attention->make_workspace(arena_)) {
  if (activations_.each_row.width > 0) {
    std::vector<int32_t> counting(arena_.batch_rows());
    std::iota(counting.begin(), counting.end(), 0);
    upload(device_, counting, activations_.each_row);
  }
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
  upload(device_, padded_indices_, column);
}

void Workspace::prepare(const Batch& batch, std::optional<int> variant) {
  require(batch.rows() <= arena_.batch_rows(), "internal error: a batch of ", batch.rows(),
          " rows is over the capacity");
  batch_ = &batch;
  const Range held = config_.shard.of_width(config_.vocab_size);
  staged_tokens_.clear();
  for (const Token token : batch.tokens)
    staged_tokens_.push_back(held.contains(token) ? token - held.first : -1);
  upload_padded(staged_tokens_, activations_.tokens);
  upload_padded(batch.output_rows, activations_.output_rows);
  if (activations_.token_ids.width > 0) upload_token_ids();
  chunks_.clear();
  padded_rows_ = 0;
  batch.rows() <= most_rows_ ? turn_to(batch, 0, variant) : cut_into_chunks();
}

// Between segments, so each gets the bits that it would in a batch of its own.
void Workspace::cut_into_chunks() {
  for (const Segment& segment : batch_->segments) {
    if (chunks_.empty() || chunks_.back().rows() + segment.rows > most_rows_)
      chunks_.emplace_back();
    chunks_.back().append(std::span(batch_->tokens).subspan(segment.first_row, segment.rows),
                          segment.cached, segment.pages, segment.sliding_pages, segment.before);
  }
}

void Workspace::turn_to(const Batch& chunk, int first_row, std::optional<int> variant) {
  device_.prepare(chunk);
  if (instrument_ != nullptr) instrument_->watch(chunk);
  if (chunks_.empty()) padded_rows_ = pad();
  attention_->prepare(device_, {chunk, padded_rows_, variant, first_row});
}

void Workspace::upload_token_ids() {
  upload_padded(batch_->tokens, activations_.token_ids);
  staged_tokens_.clear();
  for (const int32_t row : batch_->output_rows) staged_tokens_.push_back(batch_->tokens[row]);
  upload_padded(staged_tokens_, activations_.output_token_ids);
}

// Static shapes pad every batch. Otherwise only decode steps are, for a device that replays them.
int Workspace::pad() const {
  const Batch& batch = *batch_;
  if (!buckets_.empty()) return bucket(batch.rows());
  // Padding would count in a profile. But the ranks must all pad alike, and only one is profiled.
  if (instrument_ != nullptr && config_.shard.ranks == 1) return 0;
  const auto decodes = [](const Segment& segment) { return segment.rows <= kMaxDecodeRows; };
  const bool regular = batch.output_rows.empty() || std::ssize(batch.output_rows) == batch.rows();
  return regular && std::ranges::all_of(batch.segments, decodes) ? device_.pad() : 0;
}

// All that a pass's calls depend on, but for its size.
int Workspace::graph_key(PassKind kind) const {
  return attention_->variant() << 8 | static_cast<int>(kind) << 1 | (output_rows() > 0 ? 1 : 0);
}

int Workspace::output_rows() const {
  const auto wanted = static_cast<int>(batch_->output_rows.size());
  return wanted > 0 && padded_rows_ > 0 && buckets_.empty() ? padded_rows_ : bucket(wanted);
}

void Workspace::embed(const Matrix& table, Tensor out) const {
  const Pass through = pass();
  const int hidden = config_.hidden_size;
  const Tensor rows = out.width == hidden ? out : activations_.normed.first_rows(out.rows);
  through.ops.embed(table, activations_.tokens, rows);
  through.communicator.all_reduce(rows);
  for (int first = 0; out.width > hidden && first < config_.stream_width(); first += hidden)
    through.ops.gather_rows(rows, activations_.each_row, out.columns(first, hidden));
}

Pass Workspace::pass() const {
  const SegmentRange segments{0, static_cast<int>(batch_->segments.size())};
  if (instrument_ != nullptr)
    return {*instrument_, *instrument_, activations_, segments, activations_.token_ids, most_rows_};
  return {device_.operations(),   communicator_, activations_, segments,
          activations_.token_ids, most_rows_};
}

}  // namespace abyssal
