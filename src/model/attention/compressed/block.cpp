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

CompressedBlock::CompressedBlock(const CompressedWorkspace& workspace, const CompressedLayer& layer,
                                 const Loader& weights, const CompressedCaches& caches)
    : workspace_(workspace),
      config_(workspace.config),
      layer_(layer),
      rotations_(workspace.rotations.at(layer.ratio)),
      window_(*caches.window),
      entries_(caches.entries),
      down_(weights.projections("down")),
      query_norm_(weights.vector("query_norm")),
      query_up_(weights.matrix("query_up")),
      ones_(weights.device(), 1, config_.head_width),
      record_norm_(weights.vector("record_norm")),
      sinks_(weights.vector("sinks")),
      group_output_(weights.matrix("group_output")),
      output_(weights.matrix("output")) {
  upload(weights.device(), std::vector(config_.head_width, 1.0F), ones_.view());
  if (layer.makes_entries)
    compressor_.emplace(workspace, weights.within("compressor"), caches.entry_inputs);
  if (layer.selects) indexer_.emplace(workspace, layer, weights.within("indexer"), caches);
}

void CompressedBlock::write_kv(const Pass& pass, Tensor x) {
  Operations& ops = pass.ops;
  const Tensor projected = workspace_.projected.first_rows(x.rows);
  down_.apply(ops, x, projected);

  const Tensor record = projected.columns(config_.query_rank, config_.head_width);
  ops.rms_norm(record, record_norm_.view(), config_.norm_epsilon, record);
  rotate_ends(ops, record, rotations_.forward);
  write_records(ops, window_, record);
  if (!compressor_) return;

  const Tensor entries = workspace_.entries.first_rows(x.rows);
  compressor_->compress(ops, x, entries);
  if (indexer_) indexer_->write_kv(ops, x, entries);
  rotate_ends(ops, entries, rotations_.entry);
  write_records(ops, *entries_, entries);
}

void CompressedBlock::forward(const Pass& pass, Tensor x, Tensor out) {
  write_kv(pass, x);
  Operations& ops = pass.ops;
  const Tensor latent = workspace_.projected.first_rows(x.rows).columns(0, config_.query_rank);
  const Tensor all_heads = workspace_.heads.first_rows(x.rows);
  const Tensor heads = all_heads.split_heads(config_.heads);
  ops.rms_norm(latent, query_norm_.view(), config_.norm_epsilon, latent);
  ops.linear(latent, *query_up_, all_heads);
  if (!config_.is_v41) ops.rms_norm(heads, ones_.view(), config_.norm_epsilon, heads);
  rotate_ends(ops, heads, rotations_.forward);

  Queries queries{heads, {}, static_cast<float>(1 / std::sqrt(config_.head_width))};
  queries.sinks = sinks_.view();
  if (layer_.is_sparse && workspace_.selects) {
    if (indexer_) indexer_->select(pass, x, latent);
    queries.selection = workspace_.selection();
  }
  ops.attend_windowed(window_, entries_, pass.segments, queries, heads);
  // The values were rotated as keys. Turning back leaves only their distance from the query.
  rotate_ends(ops, heads, rotations_.back);

  const int groups = config_.output_groups;
  const Tensor grouped = workspace_.grouped.first_rows(x.rows);
  ops.linear(all_heads.split_heads(groups), *group_output_, grouped.split_heads(groups));
  ops.linear(grouped, *output_, out);
}

}  // namespace abyssal
