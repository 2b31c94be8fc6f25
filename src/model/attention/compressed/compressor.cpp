#include "model/attention/compressed/compressor.h"

namespace abyssal {

void Compressor::add_weights(const WeightScope& scope, const CompressedConfig& config, int ratio,
                             int width) {
  const int inputs = CompressedConfig::groups_pooled(ratio) * width;
  std::vector<Part> parts = {{"wkv.weight", inputs, config.hidden_size}};
  if (ratio > 1) parts.push_back({"wgate.weight", inputs, config.hidden_size});
  scope.add_input("projection", Role::kCompressor, std::move(parts));
  if (!config.is_v41) scope.table("position_bias", {"ape", ratio, inputs});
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

Compressor::Compressor(const CompressedWorkspace& workspace, const Loader& weights, KvCache* inputs)
    : workspace_(workspace),
      inputs_(inputs),
      projection_(weights.projections("projection")),
      position_bias_(weights.vector_if(!workspace.config.is_v41, "position_bias")),
      norm_(weights.vector("norm")) {
  if (workspace.config.is_v41 && inputs != nullptr)  // Zeros.
    position_bias_ = {weights.device(), inputs->spec().window, inputs->spec().second_width};
}

void Compressor::compress(Operations& ops, Tensor x, Tensor out) const {
  if (inputs_ != nullptr) {
    const Tensor inputs =
        workspace_.compressor_inputs.first_rows(x.rows).columns(0, inputs_->spec().width());
    projection_.apply(ops, x, inputs);
    ops.compress(*inputs_, inputs, position_bias_.view(), out);
  } else {
    projection_.apply(ops, x, out);
  }
  ops.rms_norm(out, norm_.view(), workspace_.config.norm_epsilon, out);
}

}  // namespace abyssal
