#include "model/engram/engram.h"

#include <algorithm>
#include <functional>

#include "core/error.h"

namespace abyssal {

void Engram::add_weights(const WeightScope& layer, const ModelConfig& config, int table) {
  const WeightScope scope = layer.within("engram", "engram");
  const EngramConfig& engram = config.engram;
  const int hidden = config.hidden_size;
  scope.add("table", Role::kLookup,
            {{"embed.weight", engram.table_rows[table], engram.head_width}});
  scope.add("projection", Role::kAttention,
            {{"wkv.weight", config.stream_width() + hidden, engram.width()}}, ShardAxis::kWidth);
  scope.table("stream_norm", {"q_weight", config.residual.streams, hidden});
  scope.table("key_norm", {"k_weight", config.residual.streams, hidden});
}

Engram::Engram(const Workspace& workspace, const Loader& weights)
    : workspace_(workspace),
      config_(workspace.config().engram),
      tables_(weights.tables()),
      columns_(workspace.config().shard.of_width(config_.width())),
      classes_(weights.host_indices("token_classes", config_.classes)) {
  heads_.first = columns_.first / config_.head_width;
  heads_.count = ceil_div(columns_.end(), config_.head_width) - heads_.first;
  const ModelConfig& model = workspace.config();
  for (NgramHash& hash : ngram_hashes(config_)) {
    const Loader own =
        weights.within(concat("layers.", config_.layers[memories_.size()], ".engram"));
    std::vector<float> product = own.host_floats("stream_norm");
    std::ranges::transform(product, own.host_floats("key_norm"), product.begin(),
                           std::multiplies());
    memories_.push_back({std::move(hash),
                         own.matrix("projection"),
                         {weights.device(), model.residual.streams, model.hidden_size}});
    upload(weights.device(), product, memories_.back().weights.view());
  }
}

void Engram::find_rows(const NgramHash& hash) {
  const Batch& batch = workspace_.batch();
  const int lookback = config_.longest - 1;
  std::vector<int32_t> classes;
  std::vector<int32_t> all(config_.rows_per_token());
  rows_.clear();
  for (const Segment& segment : batch.segments) {
    const int known = std::min(segment.cached, lookback);
    require(std::ssize(segment.before) >= known, "internal error: Engram lacks earlier tokens");
    classes.assign(lookback - known, classes_[config_.pad]);
    for (const Token token : segment.before.last(known)) classes.push_back(classes_[token]);
    for (const Token token : std::span(batch.tokens).subspan(segment.first_row, segment.rows)) {
      classes.push_back(classes_[token]);
      hash.find_rows(classes, all.data());
      rows_.insert(rows_.end(), all.begin() + heads_.first, all.begin() + heads_.end());
    }
  }
}

void Engram::prepare() {
  for (int table = 0; table < std::ssize(memories_); ++table) {
    find_rows(memories_[table].hash);
    tables_.request(table, rows_);
  }
  // A pass that may be replayed can't stop for them.
  for (int table = 0; workspace_.is_padded() && table < std::ssize(memories_); ++table)
    bring(table, 0, workspace_.rows());
}

Tensor Engram::found(int table, int rows) const {
  return Tensor::contiguous(workspace_.activations().engram_rows[table].data, rows,
                            heads_.count * config_.head_width);
}

void Engram::bring(int table, int first, int rows) const {
  const Tensor room = found(table, rows);
  const size_t size = rows * room.row_stride;
  std::span<const float> values = tables_.await(table).subspan(first * room.row_stride);
  std::vector<float> padded;  // An upload has a static shape too.
  if (values.size() < size) {
    padded.resize(size);
    std::ranges::copy(values, padded.begin());
    values = padded;
  }
  workspace_.device().upload(std::as_bytes(values.first(size)), room.data);
}

void Engram::add_to(int layer, Tensor stream) const {
  const auto table =
      static_cast<int>(std::ranges::find(config_.layers, layer) - config_.layers.begin());
  if (table == std::ssize(memories_)) return;
  const Pass pass = workspace_.pass();
  const StreamSpec& spec = workspace_.config().residual;
  pass.in_chunks(stream.rows, [&](int first, int rows) {
    if (!workspace_.is_padded()) bring(table, first, rows);
    const Tensor memory = pass.activations.engram_memory.first_rows(rows);
    pass.ops.linear(found(table, rows).columns(columns_.first % config_.head_width, columns_.count),
                    *memories_[table].projection, memory);
    pass.communicator.all_reduce(memory);
    pass.ops.recall(memory.split_heads(spec.streams + 1), memories_[table].weights.view(),
                    spec.norm_epsilon,
                    streams_of(workspace_.config(), stream.slice_rows(first, rows)));
  });
}

}  // namespace abyssal
