#include "backend/operations.h"

namespace abyssal {

void Operations::add_and_norm(const Norm& norm) {
  if (norm.addend.width > 0) add(norm.addend, 1, norm.x);
  rms_norm(norm.x, norm.weight, norm.epsilon, norm.out);
}

void Operations::norm_and_linear(const Norm& norm, const Matrix& weight, Tensor out) {
  add_and_norm(norm);
  linear(norm.out, weight, out);
}

void Operations::rotate_and_cache(KvCache& cache, const Projected& heads) {
  for (const auto& [x, norm, first_rotated] : {heads.keys, heads.queries}) {
    if (x.width == 0) continue;
    const Tensor normed = x.columns(0, norm.width);
    if (norm.width > 0) rms_norm(normed, norm, heads.epsilon, normed);
    rope(x.columns(first_rotated, heads.angles.width), heads.angles, heads.layout);
  }
  write_cache(cache, heads.first(cache.spec()), heads.second(cache.spec()));
}

}  // namespace abyssal
