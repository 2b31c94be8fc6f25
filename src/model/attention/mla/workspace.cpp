#include "model/attention/mla/workspace.h"

#include <algorithm>

#include "model/attention/mla/block.h"

namespace abyssal {
namespace {

// Each run of a padded pass spans all its rows. Selection keeps all of a short sequence, so sparse
// attention serves every length. An absorbed run spoils the others' rows, and so may only come
// first.
void pad_runs(std::vector<Run>& runs, int segments, int rows) {
  using enum Run::Form;
  const bool sparse = std::ranges::count(runs, kSparse, &Run::form) > 0;
  const bool expands = !sparse && std::ranges::max(runs, {}, &Run::rows).form == kExpanded;
  const int leading = !expands ? segments : runs[0].form == kAbsorbed ? runs[0].segments.count : 0;
  runs.clear();
  if (leading > 0) runs.push_back({{0, leading}, 0, rows, sparse ? kSparse : kAbsorbed});
  if (expands) runs.push_back({{leading, segments - leading}, 0, rows, kExpanded});
}

}  // namespace

Run::Form cheapest_form(const MlaConfig& config, const Segment& segment) {
  if (config.is_sparse() && segment.length() > config.indexer.top_k) return Run::Form::kSparse;
  if (segment.rows <= kMaxDecodeRows) return Run::Form::kAbsorbed;
  // For each head. A new token passes through W_UK and W_UV in either form, a cached one only if it
  // is expanded.
  const double head_width = config.content_width + config.value_width;
  const double pairs = segment.rows * (segment.cached + (segment.rows + 1) / 2.0);
  const double saved = pairs * (2 * config.latent_rank - head_width);
  const double spent = head_width * config.latent_rank * segment.cached;
  return saved > spent ? Run::Form::kExpanded : Run::Form::kAbsorbed;
}

MlaWorkspace::MlaWorkspace(const MlaConfig& config, Arena& arena)
    : config(config), rope(config.rope, arena) {
  const bool low_rank = config.query_rank > 0;
  const int query_part = low_rank ? config.query_rank : config.query_width();
  projected = arena.per_row(query_part + config.latent_rank + config.rope.width);
  queries = arena.per_row(low_rank ? config.query_width() : 0);
  absorbed = arena.per_row(config.heads * config.latent_rank);
  attended = arena.per_row(config.heads * config.value_width);

  const IndexerConfig& indexer = config.indexer;
  index_keys = arena.per_row(indexer.width);
  index_queries = arena.per_row(indexer.heads * indexer.width);
  index_head_weights = arena.per_row(indexer.heads);
  selections = arena.per_batch_row<int32_t>(indexer.top_k);
}

std::unique_ptr<AttentionBlock> MlaWorkspace::make_block(int layer, const Loader& weights,
                                                         std::span<KvCache* const> caches) {
  std::unique_ptr<Indexer> indexer;
  if (config.has_indexer(layer))
    indexer = std::make_unique<Indexer>(*this, weights.within("indexer"), *caches[1]);
  return std::make_unique<MlaBlock>(*this, weights, *caches[0], std::move(indexer));
}

void MlaWorkspace::prepare(Device& device, const PaddedBatch& padded) {
  rope.prepare(device, padded);
  selection = selections.slice_rows(padded.first_row, selections.rows - padded.first_row);
  runs.clear();
  int segments = 0;
  for (const Segment& segment : padded.batch.segments) {
    const Run::Form form =
        padded.variant ? static_cast<Run::Form>(*padded.variant) : cheapest_form(config, segment);
    if (runs.empty() || runs.back().form != form)
      runs.push_back({{segments, 0}, segment.first_row, 0, form});
    runs.back().segments.count += 1;
    runs.back().rows += segment.rows;
    ++segments;
  }
  if (padded.padded_rows > 0) pad_runs(runs, segments, padded.padded_rows);
}

std::vector<int> MlaWorkspace::variants(int rows) const {
  std::vector<int> forms = {static_cast<int>(Run::Form::kAbsorbed)};
  if (rows > kMaxDecodeRows) forms.push_back(static_cast<int>(Run::Form::kExpanded));
  if (config.is_sparse()) forms.push_back(static_cast<int>(Run::Form::kSparse));
  return forms;
}

}  // namespace abyssal
