#include "model/residual.h"

namespace abyssal {
namespace {

class PlainSum final : public Residual {
 public:
  PlainSum(const ModelConfig& config, const Loader& weights, const std::string& prefix)
      : epsilon_(config.norm_epsilon), norm_(weights.vector(prefix + "norm")) {}

  Norm read(const Pass& /*pass*/, ResidualStream& stream, Tensor out) const override {
    const Tensor addend = std::exchange(stream.lacks_branch, false) ? stream.branch : Tensor();
    return {stream.rows, norm_.view(), epsilon_, out, addend};
  }
  void write(const Pass& /*pass*/, ResidualStream& stream) const override {
    stream.lacks_branch = true;
  }

 private:
  float epsilon_;
  Owned<float> norm_;
};

// Each token decides, from all its streams, how much of each a branch reads, how much of the result
// each gets, and how they flow into one another.
class Mixer {
 public:
  Mixer(const ModelConfig& config, const Loader& weights, const std::string& prefix)
      : spec_(config.residual),
        projection_(weights.vector(prefix + "mix")),
        scale_(weights.vector(prefix + "mix_scale")),
        base_(weights.vector(prefix + "mix_base")) {}

  int width() const { return base_.view().width; }

  void weigh(const Pass& pass, Tensor streams, Tensor mix) const {
    pass.in_chunks(streams.rows, [&](int first, int rows) {
      pass.ops.weigh_streams(streams.slice_rows(first, rows),
                             {projection_.view(), scale_.view(), base_.view()}, spec_,
                             mix.slice_rows(first, rows));
    });
  }

 private:
  StreamSpec spec_;
  Owned<float> projection_;
  Owned<float> scale_;
  Owned<float> base_;
};

// DeepSeek V4's mHC.
class HyperConnection final : public Residual {
 public:
  HyperConnection(const ModelConfig& config, const Loader& weights, const std::string& prefix)
      : config_(config), mixer_(config, weights, prefix), norm_(weights.vector(prefix + "norm")) {}

  Norm read(const Pass& pass, ResidualStream& stream, Tensor out) const override {
    const Tensor streams = streams_of(config_, stream.rows);
    const Tensor sum = pass.activations.normed.first_rows(streams.rows);
    mixer_.weigh(pass, streams, mix_of(pass, streams));
    pass.ops.read_streams(streams, mix_of(pass, streams), sum);
    return {sum, norm_.view(), config_.norm_epsilon, out};
  }

  void write(const Pass& pass, ResidualStream& stream) const override {
    const Tensor streams = streams_of(config_, stream.rows);
    pass.ops.write_streams(stream.branch, mix_of(pass, streams), streams);
  }

 private:
  Tensor mix_of(const Pass& pass, Tensor stream) const {
    return pass.activations.mix.first_rows(stream.rows).columns(0, mixer_.width());
  }

  const ModelConfig& config_;
  Mixer mixer_;
  Owned<float> norm_;
};

// V4.1's, in which a mix says how to write this branch and how to read the next. The first branch
// reads the first stream.
class ShiftedConnection final : public Residual {
 public:
  ShiftedConnection(const ModelConfig& config, const Loader& weights, const std::string& prefix,
                    bool is_first)
      : config_(config), is_first_(is_first), norm_(weights.vector(prefix + "norm")) {
    if (!prefix.empty()) mixer_.emplace(config, weights, prefix);
  }

  Norm read(const Pass& pass, ResidualStream& stream, Tensor out) const override {
    const Tensor rows = stream.rows;
    const Tensor sum = is_first_ ? rows.columns(0, config_.hidden_size)
                                 : pass.activations.normed.first_rows(rows.rows);
    if (!is_first_) pass.ops.read_streams(streams_of(config_, rows), mix_of(rows), sum);
    return {sum, norm_.view(), config_.norm_epsilon, out};
  }

  void write(const Pass& pass, ResidualStream& stream) const override {
    const Tensor streams = streams_of(config_, stream.rows);
    mixer_->weigh(pass, streams, mix_of(stream.rows));
    pass.ops.write_streams(stream.branch, mix_of(stream.rows), streams);
  }

 private:
  Tensor mix_of(Tensor stream) const {
    return stream.columns(config_.stream_width(), config_.residual.mix_width());
  }

  const ModelConfig& config_;
  bool is_first_;
  std::optional<Mixer> mixer_;  // The output head only reads.
  Owned<float> norm_;
};

}  // namespace

std::unique_ptr<Residual> make_residual(const ModelConfig& config, const Loader& weights,
                                        const std::string& prefix, bool is_first) {
  if (config.shifted_reads)
    return std::make_unique<ShiftedConnection>(config, weights, prefix, is_first);
  if (config.has_streams()) return std::make_unique<HyperConnection>(config, weights, prefix);
  return std::make_unique<PlainSum>(config, weights, prefix);
}

}  // namespace abyssal
