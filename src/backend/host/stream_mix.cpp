#include "backend/host/stream_mix.h"

#include <algorithm>
#include <cmath>

namespace abyssal {
namespace {

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Divides each of n lines of the matrix by its sum. Line i has the elements i * apart + k * step.
void normalize_lines(float* matrix, int64_t n, int apart, int step, float epsilon) {
  for (int64_t i = 0; i < n; ++i) {
    float sum = 0;
    for (int64_t k = 0; k < n; ++k) sum += matrix[i * apart + k * step];
    for (int64_t k = 0; k < n; ++k) matrix[i * apart + k * step] /= sum + epsilon;
  }
}

void sinkhorn(const StreamSpec& spec, float* matrix) {
  const int n = spec.streams;
  for (int64_t i = 0; i < n; ++i) {
    const std::span row(matrix + i * n, n);
    const float largest = std::ranges::max(row);
    float sum = 0;
    for (float& value : row) sum += value = std::exp(value - largest);
    for (float& value : row) value = value / sum + spec.epsilon;
  }
  for (int round = 0; round < spec.iterations; ++round) {
    if (round > 0) normalize_lines(matrix, n, n, 1, spec.epsilon);
    normalize_lines(matrix, n, 1, n, spec.epsilon);
  }
}

}  // namespace

void finish_mix(const StreamWeights& weights, const StreamSpec& spec, std::span<float> mix) {
  const int64_t n = spec.streams;
  for (int i = 0; i < std::ssize(mix); ++i) {
    const int64_t part = std::min<int64_t>(i / n, 2);
    const float z = mix[i] * weights.scale.data[part] + weights.base.data[i];
    mix[i] = part == 0 ? sigmoid(z) + spec.epsilon : part == 1 ? 2 * sigmoid(z) : z;
  }
  if (std::ssize(mix) > n) sinkhorn(spec, &mix[2 * n]);
}

}  // namespace abyssal
