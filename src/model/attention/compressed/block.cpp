#include "model/attention/compressed/block.h"

#include <cmath>

namespace abyssal {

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

// `heads` are the queries, if they are wanted.
void CompressedBlock::rotate_and_cache(Operations& ops, Tensor x, Tensor heads) {
  const Tensor record =
      workspace_.projected.first_rows(x.rows).columns(config_.query_rank, config_.head_width);
  const Tensor angles = rotations_.forward.angles();
  const int content = config_.head_width - angles.width;
  ops.rotate_and_cache(window_,
                       {.queries = {heads, config_.is_v41 ? Tensor() : ones_.view(), content},
                        .keys = {record, record_norm_.view(), content},
                        .angles = angles,
                        .epsilon = config_.norm_epsilon});
  if (!compressor_) return;

  const Tensor entries = workspace_.entries.first_rows(x.rows);
  compressor_->compress(ops, x, entries);
  if (indexer_) indexer_->write_kv(ops, x, entries);
  ops.rotate_and_cache(*entries_,
                       {.keys = {entries, {}, content}, .angles = rotations_.entry.angles()});
}

void CompressedBlock::write_kv(const Pass& pass, const Norm& input) {
  down_.apply(pass.ops, input, workspace_.projected.first_rows(input.x.rows));
  rotate_and_cache(pass.ops, input.out, {});
}

void CompressedBlock::forward(const Pass& pass, const Norm& input, Tensor out) {
  Operations& ops = pass.ops;
  const Tensor x = input.out;
  const Tensor projected = workspace_.projected.first_rows(x.rows);
  const Tensor latent = projected.columns(0, config_.query_rank);
  const Tensor all_heads = workspace_.heads.first_rows(x.rows);
  const Tensor heads = all_heads.split_heads(config_.heads);
  down_.apply(ops, input, projected);
  ops.norm_and_linear({latent, query_norm_.view(), config_.norm_epsilon, latent}, *query_up_,
                      all_heads);
  rotate_and_cache(ops, x, heads);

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
