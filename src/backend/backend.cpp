#include "backend/backend.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"

namespace abyssal {
namespace {

Token draw_from(std::span<const float> logits, const SamplingParams& draw) {
  if (!std::isfinite(max_magnitude(logits))) return kNotDrawn;
  std::vector<Token> order(logits.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](Token a, Token b) { return logits[a] > logits[b]; });
  if (draw.temperature == 0) return order[0];

  std::vector<double> through;  // The weight of each token and of all before it.
  size_t likely = 0;
  for (const Token token : order) {
    if (draw.top_k > 0 && std::ssize(through) == draw.top_k) break;
    const double weight = std::exp((double{logits[token]} - logits[order[0]]) / draw.temperature);
    through.push_back(weight + (through.empty() ? 0 : through.back()));
    likely += weight >= draw.min_p ? 1 : 0;
  }
  const double kept = std::min(*std::ranges::lower_bound(through, draw.top_p * through.back()),
                               through[likely - 1]);
  return order[std::ranges::upper_bound(through, draw.point * kept) - through.begin()];
}

}  // namespace

void Backend::lack(const char* operation) const {
  fail("internal error: the ", capabilities_.name, " kernels have no '", operation, "'");
}

void Backend::mlp(Tensor x, const Mlp& weights, Tensor out) {
  const Owned<float> gate(*this, x.rows, weights.gate->layout().rows);
  const Owned<float> up(*this, x.rows, weights.up->layout().rows);
  linear(x, *weights.gate, gate.view());
  linear(x, *weights.up, up.view());
  silu_multiply(gate.view(), up.view(), weights.limit);
  linear(gate.view(), *weights.down, out);
}

void Backend::finish_experts(const ExpertWork& work, Tensor out) {
  const std::vector<int32_t> experts = abyssal::download(*this, work.routing.experts);
  const std::vector<float> weights = abyssal::download(*this, work.routing.weights);
  const std::vector<float> zeros(out.width);
  const Owned<float> term(*this, 1, out.width);
  std::vector<int> choices(work.routing.experts.width);
  for (int row = 0; row < out.rows; ++row) {
    const Tensor x = work.x.slice_rows(row, 1);
    const Tensor sum = out.slice_rows(row, 1);
    if (work.shared != nullptr) {
      mlp(x, *work.shared, sum);
    } else {
      abyssal::upload(*this, zeros, sum);
    }
    // In the order of the experts, as they are when they come from a disk.
    std::iota(choices.begin(), choices.end(), row * work.routing.experts.width);
    std::ranges::stable_sort(choices, {}, [&](int choice) { return experts[choice]; });
    for (const int choice : choices) {
      const int expert = work.index_of(experts[choice]);
      if (expert < 0) continue;
      mlp(x, work.routed[expert], term.view());
      add(term.view(), weights[choice], sum);
    }
  }
}

void Backend::sample(Tensor logits, std::span<const SamplingParams> draws,
                     std::span<Token> tokens) {
  for (int row = 0; row < logits.rows; ++row)
    tokens[row] = draw_from(abyssal::download(*this, logits.slice_rows(row, 1)), draws[row]);
}

}  // namespace abyssal
