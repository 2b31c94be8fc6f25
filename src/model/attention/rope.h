// Rotary position embeddings, with the published ways of stretching them.
#pragma once

#include <vector>

#include "model/attention/kind.h"

namespace abyssal {

struct RopeConfig {
  enum class Scaling : uint8_t { kNone, kLinear, kYarn, kLlama3 };

  int width = 0;
  RopeLayout layout = RopeLayout::kHalfSplit;
  double theta = 0;
  Scaling scaling = Scaling::kNone;
  double factor = 1;
  int original_positions = 0;
  // Pairs that turn more than `fast_turns` times over the original positions keep their frequency,
  // those under `slow_turns` are slowed by `factor`, and those between are blended.
  double fast_turns = 0;
  double slow_turns = 0;
  bool whole_pair_bounds = true;  // YaRN rounds the blend's ends outwards to whole pairs.
  double amplitude = 1;           // Multiplies cosine and sine.
  double score_factor = 1;        // Multiplies MLA's softmax scale.
  std::vector<double> divisors;   // Of each pair's frequency, if any. GGUF keeps Llama 3's so.
};

int read_rotary_width(const Fields& fields, const std::string& key,
                      std::optional<int> fallback = {});
// From an object such as `rope_scaling`. It leaves `theta` alone.
void read_rope_scaling(const Fields& fields, int max_positions, RopeConfig& rope);
RopeConfig read_rope(const Fields& fields, const ModelConfig& model, int width, RopeLayout layout);

// The rotation of each pair at a position. Frequencies and angles are rounded to float32 where
// transformers rounds them, since models were trained on those values.
class Rope {
 public:
  explicit Rope(const RopeConfig& config);

  // Writes the cosines of all pairs, then their sines.
  void angles(int position, float* out) const;

 private:
  std::vector<float> frequencies_;
  float amplitude_;
};

// The angles of a batch's rows, on the device.
class RopeTable {
 public:
  // A row at position p gets the angles of position sign * p + shift.
  RopeTable(const RopeConfig& config, Arena& arena, int sign = 1, int shift = 0)
      : rope_(config), sign_(sign), shift_(shift), angles_(arena.per_row(config.width)) {}

  void prepare(Device& device, const PaddedBatch& padded);
  Tensor angles() const { return angles_; }

 private:
  Rope rope_;
  int sign_;
  int shift_;
  Tensor angles_;
  std::vector<float> staged_;
};

}  // namespace abyssal
