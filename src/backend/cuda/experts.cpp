#include "backend/cuda/experts.h"

#include <algorithm>

#include "backend/cuda/kernels/routing.h"
#include "core/error.h"

namespace abyssal::cuda {
namespace {

Tensor take_tensor(Scratch& scratch, int rows, int heads, int width) {
  return Tensor::contiguous(scratch.take<float>(int64_t{rows} * heads * width), rows, heads * width)
      .split_heads(heads);
}

// silu(gate x) * up x, staged for the down product. `base` has what experts add to a product, and
// x if it has been staged.
Inputs activate(Workbench& bench, Tensor x, const MlpWeights& weights, float limit, Product base) {
  const int width = weights[0].layout.rows;
  const int rows = x.rows * base.choices_per_input;
  const Inputs activated = Inputs::take(bench.scratch, weights[2].layout.format, rows, 1, width);
  Scratch briefly = bench.scratch;
  const Tensor hidden = take_tensor(briefly, rows, 2, width);
  const int together = weights[0].layout == weights[1].layout ? 2 : 1;
  for (int first = 0; first < 2; first += together) {
    const WeightFormat format = weights[first].layout.format;
    if (base.inputs.data == nullptr || !base.inputs.serves(format))
      base.inputs = stage_inputs(bench.stream, briefly, format, x);
    Product product = base;
    product.weights = weights[first];
    product.out = Operand::of(hidden).from(0, first);
    product.twin = weights[1].data;
    if (product.directory != nullptr) product.directory += first;
    const Tensor gate{hidden.data, rows, 1, width, hidden.row_stride};
    if (first + together == 2)
      product.activation = {activated, gate, gate.columns(width, width), limit};
    product.arrivals = bench.arrivals;
    multiply(bench.stream, product, together);
  }
  return activated;
}

void run_staged(Workbench bench, Tensor x, const Inputs& staged, const Mlp& mlp, Tensor out) {
  const Inputs hidden = activate(bench, x, weights_of(mlp), mlp.limit, {{}, staged, {}});
  multiply(bench.stream, {weights_of(*mlp.down), hidden, Operand::of(out)}, 1);
}

// If so, it is one more expert in their launches.
bool is_like(const DeviceExperts& experts, const Mlp* shared) {
  return shared != nullptr && shared->limit == experts.limit &&
         have_layouts_of(experts.like, weights_of(*shared));
}

}  // namespace

// x may be staged in three forms. A Streamer's round has one slot, and two rows of its own.
int64_t mlp_scratch_bytes(const Limits& limits) {
  const int64_t floats = 2 * int64_t{limits.hidden_width} +
                         std::max(limits.experts_per_token + 1L, 3L) * (limits.stream_width + 4);
  const int64_t staged = Inputs::most_bytes(limits.hidden_width + 3 * int64_t{limits.stream_width});
  return (4 * floats + staged) * limits.rows + Scratch::kSlack;
}

void run_mlp(Workbench bench, Tensor x, const Mlp& mlp, Tensor out) {
  run_staged(bench, x, {}, mlp, out);
}

bool have_layouts_of(const MlpWeights& one, const MlpWeights& other) {
  return std::ranges::equal(one, other, {}, &Weights::layout, &Weights::layout);
}

bool have_one_layout(std::span<const Mlp> experts) {
  return std::ranges::all_of(experts, [&](const Mlp& expert) {
    return expert.gate->layout() == experts[0].gate->layout() &&
           expert.up->layout() == experts[0].up->layout() &&
           expert.down->layout() == experts[0].down->layout();
  });
}

std::vector<const std::byte*> directory_of(std::span<const Mlp> experts) {
  require(have_one_layout(experts),
          "a layer's experts differ in format, which a GPU can't run: set weights");
  std::vector<const std::byte*> directory;
  for (const Mlp& expert : experts) {
    for (const Weights& weights : weights_of(expert)) directory.push_back(weights.data);
  }
  return directory;
}

MlpWeights weights_of(const Mlp& mlp) {
  return {weights_of(*mlp.gate), weights_of(*mlp.up), weights_of(*mlp.down)};
}

ActivatedExperts::ActivatedExperts(const Workbench& bench, const DeviceExperts& experts,
                                   const ExpertWork& work)
    : bench_(bench),
      chosen_{work.routing.experts, work.first_expert, experts.count, experts.directory,
              is_like(experts, work.shared)},
      weights_(chosen_.with_shared ? weights_of(*work.shared) : experts.like),
      x_(Inputs::take(bench_.scratch, weights_[0].layout.format, work.x.rows, 1, work.x.width)),
      grouping_(group_by_expert(bench_.stream, bench_.scratch, chosen_, work.x, x_)),
      hidden_(activate(bench_, work.x, weights_, experts.limit,
                       {{}, x_, {}, nullptr, grouping_, chosen_.directory, chosen_.slots()})) {}

void ActivatedExperts::finish(const ExpertWork& work, Tensor out) const {
  const bool shared_is_apart = work.shared != nullptr && !chosen_.with_shared;
  if (shared_is_apart) run_staged(bench_, work.x, x_, *work.shared, out);
  Scratch scratch = bench_.scratch;
  const Tensor terms = take_tensor(scratch, out.rows, chosen_.slots(), out.width);
  const Operand by_choice{terms.data, Element::kF32, out.width, out.width};
  Product down{weights_[2], hidden_, by_choice, nullptr, grouping_, chosen_.directory + 2};
  down.mixture = {terms, chosen_, work.routing.weights, shared_is_apart, out};
  down.arrivals = bench_.arrivals;
  multiply(bench_.stream, down, 1);
}

}  // namespace abyssal::cuda
