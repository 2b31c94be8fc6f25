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

const std::byte* const* directory_in(const ExpertWork& work) {
  return static_cast<const std::byte* const*>(work.directory->data());
}

Choices choices_in(const ExpertWork& work) {
  return {work.routing.experts, work.first_expert, static_cast<int>(work.routed.size())};
}

// silu(gate x) * up x, staged for the down product. `base` has what experts add to a product.
Inputs activate(const Stream& stream, Scratch& scratch, Tensor x, const Mlp& mlp, Product base) {
  const Weights* const both[] = {&weights_of(*mlp.gate), &weights_of(*mlp.up)};
  const int width = both[0]->layout.rows;
  const Tensor hidden = take_tensor(scratch, x.rows * base.choices_per_input, 2, width);
  const int together = both[0]->layout == both[1]->layout ? 2 : 1;
  for (int first = 0; first < 2; first += together) {
    Scratch briefly = scratch;
    Product product = base;
    product.weights = *both[first];
    product.inputs = stage_inputs(stream, briefly, product.weights.layout.format, x);
    product.out = Operand::of(hidden).from(0, first);
    product.twin = both[1]->data;
    if (product.directory != nullptr) product.directory += first;
    multiply(stream, product, together);
  }
  const Tensor gate{hidden.data, hidden.rows, 1, width, hidden.row_stride};
  return stage_inputs(stream, scratch, mlp.down->layout().format, gate, gate.columns(width, width),
                      mlp.limit);
}

}  // namespace

int64_t mlp_scratch_bytes(const Limits& limits) {
  const int64_t floats = 2 * int64_t{limits.hidden_width} +
                         int64_t{limits.experts_per_token} * (limits.stream_width + 4) + 4;
  const int64_t staged = Inputs::most_bytes(int64_t{limits.hidden_width} + limits.stream_width);
  return (4 * floats + staged) * limits.rows + Scratch::kSlack;
}

void run_mlp(const Stream& stream, Scratch scratch, Tensor x, const Mlp& mlp, Tensor out) {
  const Inputs hidden = activate(stream, scratch, x, mlp, {});
  multiply(stream, {weights_of(*mlp.down), hidden, Operand::of(out)}, 1);
}

std::vector<const std::byte*> directory_of(std::span<const Mlp> experts) {
  std::vector<const std::byte*> directory;
  for (const Mlp& expert : experts) {
    for (const auto part : {&Mlp::gate, &Mlp::up, &Mlp::down}) {
      require((expert.*part)->layout() == (experts[0].*part)->layout(),
              "a layer's experts differ in format, which a GPU can't run: set weights");
      directory.push_back(weights_of(*(expert.*part)).data);
    }
  }
  return directory;
}

ActivatedExperts::ActivatedExperts(const Stream& stream, Scratch scratch, const ExpertWork& work)
    : scratch_(scratch),
      grouping_(group_by_expert(stream, scratch_, choices_in(work))),
      hidden_(activate(
          stream, scratch_, work.x, work.routed[0],
          {{}, {}, {}, nullptr, grouping_, directory_in(work), work.routing.experts.width})) {}

void ActivatedExperts::finish(const Stream& stream, const ExpertWork& work, Tensor out) const {
  Scratch scratch = scratch_;
  const Tensor terms = take_tensor(scratch, out.rows, work.routing.experts.width, out.width);
  const Operand by_choice{terms.data, Element::kF32, out.width, out.width};
  multiply(stream,
           {weights_of(*work.routed[0].down), hidden_, by_choice, nullptr, grouping_,
            directory_in(work) + 2},
           1);
  if (work.shared != nullptr) run_mlp(stream, scratch, work.x, *work.shared, out);
  add_choices(stream, terms, choices_in(work), work.routing.weights, work.shared != nullptr, out);
}

}  // namespace abyssal::cuda
