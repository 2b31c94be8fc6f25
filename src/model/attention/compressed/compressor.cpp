#include "model/attention/compressed/compressor.h"

namespace abyssal {

void Compressor::add_weights(const WeightScope& scope, int hidden, int ratio, int width) {
  const int inputs = CompressedConfig::groups_pooled(ratio) * width;
  scope.add_input("projection", Role::kCompressor,
                  {{"wkv.weight", inputs, hidden}, {"wgate.weight", inputs, hidden}});
  scope.table("position_bias", {"ape", ratio, inputs});
  scope.vector("norm", "norm.weight", width);
}

RecordSpec Compressor::input_cache(int ratio, int width) {
  static_assert(CompressedConfig::kHeavyRatio <= kMaxPooledInputs);
  const int groups = CompressedConfig::groups_pooled(ratio);
  return {.kind = RecordSpec::Kind::kCompressorInput,
          .first_width = groups * width,
          .second_width = groups * width,
          .window = groups * ratio};
}

Compressor::Compressor(const CompressedWorkspace& workspace, const Loader& weights, KvCache& inputs)
    : workspace_(workspace),
      inputs_(inputs),
      projection_(weights.projections("projection")),
      position_bias_(weights.vector("position_bias")),
      norm_(weights.vector("norm")) {}

Tensor Compressor::compress(Operations& ops, Tensor x) const {
  const Tensor inputs =
      workspace_.compressor_inputs.first_rows(x.rows).columns(0, inputs_.spec().width());
  const Tensor entries = workspace_.entries.first_rows(x.rows).columns(0, norm_.view().width);
  const int ratio = position_bias_.view().rows;
  projection_.apply(ops, x, inputs);
  ops.compress(inputs_, inputs, position_bias_.view(), entries);
  ops.rms_norm(entries, norm_.view(), workspace_.config.norm_epsilon, entries);
  rotate_ends(ops, entries, workspace_.rotations.at(ratio).entry);
  return entries;
}

}  // namespace abyssal
