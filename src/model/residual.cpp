#include "model/residual.h"

namespace abyssal {
namespace {

class PlainSum final : public Residual {
 public:
  PlainSum(const ModelConfig& config, const Loader& weights, const std::string& prefix)
      : epsilon_(config.norm_epsilon), norm_(weights.vector(prefix + "norm")) {}

  void read(const Pass& pass, Tensor stream, Tensor out) const override {
    pass.ops.rms_norm(stream, norm_.view(), epsilon_, out);
  }
  void write(const Pass& pass, Tensor branch, Tensor stream) const override {
    pass.ops.add(branch, 1, stream);
  }

 private:
  float epsilon_;
  Owned<float> norm_;
};

// DeepSeek V4's mHC. Each token decides, from all its streams, how much of each the branch reads,
// how much of the result each gets, and how they flow into one another.
class HyperConnection final : public Residual {
 public:
  HyperConnection(const ModelConfig& config, const Loader& weights, const std::string& prefix)
      : spec_(config.residual),
        projection_(weights.vector(prefix + "mix")),
        scale_(weights.vector(prefix + "mix_scale")),
        base_(weights.vector(prefix + "mix_base")),
        norm_(weights.vector(prefix + "norm")) {}

  void read(const Pass& pass, Tensor stream, Tensor out) const override {
    const Tensor streams = stream.split_heads(spec_.streams);
    const Tensor mix = mix_of(pass, stream);
    const Tensor sum = pass.activations.normed.first_rows(stream.rows);
    pass.in_chunks(stream.rows, [&](int first, int rows) {
      pass.ops.weigh_streams(streams.slice_rows(first, rows),
                             {projection_.view(), scale_.view(), base_.view()}, spec_,
                             mix.slice_rows(first, rows));
    });
    pass.ops.read_streams(streams, mix, sum);
    pass.ops.rms_norm(sum, norm_.view(), spec_.norm_epsilon, out);
  }

  void write(const Pass& pass, Tensor branch, Tensor stream) const override {
    pass.ops.write_streams(branch, mix_of(pass, stream), stream.split_heads(spec_.streams));
  }

 private:
  Tensor mix_of(const Pass& pass, Tensor stream) const {
    return pass.activations.mix.first_rows(stream.rows).columns(0, base_.view().width);
  }

  StreamSpec spec_;
  Owned<float> projection_;
  Owned<float> scale_;
  Owned<float> base_;
  Owned<float> norm_;
};

}  // namespace

std::unique_ptr<Residual> make_residual(const ModelConfig& config, const Loader& weights,
                                        const std::string& prefix) {
  if (config.has_streams()) return std::make_unique<HyperConnection>(config, weights, prefix);
  return std::make_unique<PlainSum>(config, weights, prefix);
}

}  // namespace abyssal
