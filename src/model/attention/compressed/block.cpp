#include "model/attention/compressed/block.h"

#include <cmath>

namespace abyssal {
namespace {

void write_records(Operations& ops, KvCache& cache, Tensor records) {
  const RecordSpec& spec = cache.spec();
  ops.write_cache(cache, records.columns(0, spec.first_width),
                  records.columns(spec.first_width, spec.second_width));
}

}  // namespace

CompressedBlock::CompressedBlock(const CompressedWorkspace& workspace, int layer,
                                 const Loader& weights, std::span<KvCache* const> caches)
    : workspace_(workspace),
      config_(workspace.config),
      rotations_(workspace.rotations.at(config_.ratios[layer])),
      window_(*caches[kWindow]),
      down_(weights.projections("down")),
      query_norm_(weights.vector("query_norm")),
      query_up_(weights.matrix("query_up")),
      ones_(weights.device(), 1, config_.head_width),
      record_norm_(weights.vector("record_norm")),
      sinks_(weights.vector("sinks")),
      group_output_(weights.matrix("group_output")),
      output_(weights.matrix("output")) {
  upload(weights.device(), std::vector(config_.head_width, 1.0F), ones_.view());
  if (config_.ratios[layer] > 0) {
    entries_ = caches[kEntries];
    compressor_.emplace(workspace, weights.within("compressor"), *caches[kEntryInputs]);
  }
  if (config_.has_indexer(layer)) {
    indexer_.emplace(workspace, weights.within("indexer"), *caches[kIndexKeys],
                     *caches[kIndexInputs]);
  }
}

void CompressedBlock::write_kv(const Pass& pass, Tensor x) {
  Operations& ops = pass.ops;
  const Tensor projected = workspace_.projected.first_rows(x.rows);
  down_.apply(ops, x, projected);

  const Tensor record = projected.columns(config_.query_rank, config_.head_width);
  ops.rms_norm(record, record_norm_.view(), config_.norm_epsilon, record);
  rotate_ends(ops, record, rotations_.forward);
  write_records(ops, window_, record);
  if (compressor_) write_records(ops, *entries_, compressor_->compress(ops, x));
  if (indexer_) indexer_->write_kv(ops, x);
}

void CompressedBlock::forward(const Pass& pass, Tensor x, Tensor out) {
  write_kv(pass, x);
  Operations& ops = pass.ops;
  const Tensor latent = workspace_.projected.first_rows(x.rows).columns(0, config_.query_rank);
  const Tensor all_heads = workspace_.heads.first_rows(x.rows);
  const Tensor heads = all_heads.split_heads(config_.heads);
  ops.rms_norm(latent, query_norm_.view(), config_.norm_epsilon, latent);
  ops.linear(latent, *query_up_, all_heads);
  ops.rms_norm(heads, ones_.view(), config_.norm_epsilon, heads);
  rotate_ends(ops, heads, rotations_.forward);

  Queries queries{heads, {}, static_cast<float>(1 / std::sqrt(config_.head_width))};
  queries.sinks = sinks_.view();
  if (indexer_ && workspace_.selects) queries.selection = indexer_->select(pass, x, latent);
  ops.attend_windowed(window_, entries_, pass.segments, queries, heads);
  // The values were rotated as keys. Turning back leaves only their distance from the query.
  rotate_ends(ops, heads, rotations_.back);

  const int groups = config_.output_groups;
  const Tensor grouped = workspace_.grouped.first_rows(x.rows);
  ops.linear(all_heads.split_heads(groups), *group_output_, grouped.split_heads(groups));
  ops.linear(grouped, *output_, out);
}

}  // namespace abyssal
