#include <cmath>
#include <numeric>

#include "check/cases.h"

namespace abyssal::check {
namespace {

struct Size {
  int rows;
  int heads;
  int width;
};

using RowCase = Outcome (*)(Backend&, Operands&, const Size&);

Outcome embed(Backend& backend, Operands& make, const Size& size) {
  const auto table = make.matrix({WeightFormat::kQ8, 1, 50, size.width});
  std::vector<int32_t> tokens(size.rows);
  for (int i = 0; i < size.rows; ++i) tokens[i] = i == 1 ? -1 : 49 - i * 7 % 50;
  const Tensor out = make.poisoned(size.rows, 1, size.width);
  backend.embed(*table, make.indices(size.rows, tokens), out);
  return make.outcome(out);
}

Outcome gather_rows(Backend& backend, Operands& make, const Size& size) {
  std::vector<int32_t> rows(size.rows);
  std::iota(rows.rbegin(), rows.rend(), 2);
  const Tensor x = make.random(size.rows + 2, 1, size.width);
  const Tensor out = make.poisoned(size.rows, 1, size.width);
  backend.gather_rows(x, make.indices(size.rows, rows), out);
  return make.outcome(out);
}

Outcome add(Backend& backend, Operands& make, const Size& size) {
  const Tensor sum = make.random(size.rows, 1, size.width);
  backend.add(make.random(size.rows, 1, size.width), 2.5, sum);
  backend.add(make.random(1, 1, size.width).repeat_row(size.rows), 1, sum);
  return make.outcome(sum);
}

Outcome silu_multiply(Backend& backend, Operands& make, const Size& size) {
  const Tensor gate = make.random(size.rows, 1, size.width, size.width > 100 ? 200 : 4);
  backend.silu_multiply(gate, make.random(size.rows, 1, size.width), INFINITY);
  return make.outcome(gate);
}

Outcome clamped_swiglu(Backend& backend, Operands& make, const Size& size) {
  const Tensor gate = make.random(size.rows, 1, size.width, 6);
  backend.silu_multiply(gate, make.random(size.rows, 1, size.width, 6), 2);
  return make.outcome(gate);
}

Outcome rms_norm(Backend& backend, Operands& make, const Size& size) {
  const Tensor x = make.random(size.rows, size.heads, size.width, 0.1F);
  backend.rms_norm(x, make.random(1, 1, size.width), 1e-3F, x);
  return make.outcome(x);
}

// The sum lies beside the result.
Outcome add_and_norm(Backend& backend, Operands& make, const Size& size) {
  const Tensor both = make.random(size.rows, 1, 2 * size.width);
  const Tensor weight = make.random(1, 1, size.width);
  backend.add_and_norm({both.columns(0, size.width), weight, 1e-3F,
                        both.columns(size.width, size.width),
                        make.random(size.rows, 1, size.width)});
  return make.outcome(both);
}

Outcome layer_norm(Backend& backend, Operands& make, const Size& size) {
  const Tensor x = make.random(size.rows, 1, size.width, 0.1F);
  const Tensor weight = make.random(1, 1, size.width);
  backend.layer_norm(x, weight, make.random(1, 1, size.width), 1e-3F);
  return make.outcome(x);
}

Outcome hadamard(Backend& backend, Operands& make, const Size& size) {
  const Tensor x = make.random(size.rows, size.heads, size.width);
  backend.hadamard(x);
  return make.outcome(x);
}

Outcome rope(Backend& backend, Operands& make, const Size& size) {
  const Tensor x = make.random(size.rows, size.heads, size.width);
  const Tensor angles = make.random(size.rows, 1, size.width);
  backend.rope(x, angles, RopeLayout::kInterleaved);
  backend.rope(x, angles, RopeLayout::kHalfSplit);
  return make.outcome(x);
}

enum class Choice : uint8_t { kByScore, kBiased, kByToken };

// Each row of the outcome has the chosen experts' weights in those experts' places.
Outcome route(Backend& backend, const RouterSpec& spec, Choice choice, float spread = 3) {
  constexpr int kRows = 19;
  constexpr int kExperts = 64;
  constexpr int kChosen = 6;
  Operands make(backend);
  const Routing routing{make.indices(kRows, std::vector<int32_t>(size_t{kRows} * kChosen)),
                        make.contiguous(kRows, std::vector<float>(size_t{kRows} * kChosen, NAN))};
  const Tensor logits = make.random(kRows, 1, kExperts, spread);
  if (choice == Choice::kByToken) {
    std::vector<int32_t> table(size_t{30} * kChosen);
    std::vector<int32_t> tokens(kRows);
    for (int i = 0; i < std::ssize(table); ++i) table[i] = i * 11 % kExperts;
    for (int i = 0; i < kRows; ++i) tokens[i] = 29 - i * 7 % 30;
    backend.route_by_token(logits, make.indices(30, table), make.indices(kRows, tokens), spec,
                           routing);
  } else {
    const Tensor bias = choice == Choice::kBiased ? make.random(1, 1, kExperts) : Tensor();
    backend.route(logits, bias, spec, routing);
  }
  const std::vector<int32_t> experts = download(backend, routing.experts);
  const std::vector<float> weights = download(backend, routing.weights);
  Outcome outcome{std::vector<float>(size_t{kRows} * kExperts), kExperts};
  for (size_t i = 0; i < experts.size(); ++i)
    outcome.values.at(i / kChosen * kExperts + experts[i]) = weights[i];
  return outcome;
}

}  // namespace

void add_row_operations(std::vector<Operation>& operations) {
  const auto add_sizes = [&](const char* name, RowCase problem, bool common_to_hosts = true) {
    Operation& operation =
        operations.emplace_back(Operation{name, kRounding, {}, common_to_hosts, {1}});
    for (const Size size : {Size{1, 1, 6}, Size{3, 5, 64}, Size{37, 2, 1046}}) {
      operation.cases.emplace_back([=](Backend& backend) {
        Operands make(backend);
        return problem(backend, make, size);
      });
    }
  };
  add_sizes("embed", embed);
  add_sizes("gather_rows", gather_rows);
  add_sizes("add", add, false);
  add_sizes("silu_multiply", silu_multiply, false);
  add_sizes("clamped_swiglu", clamped_swiglu, false);
  operations.back().needs = optional_operation::kClampedSwiglu;
  add_sizes("rms_norm", rms_norm, false);
  add_sizes("add_and_norm", add_and_norm, false);
  add_sizes("layer_norm", layer_norm);
  operations.back().needs = optional_operation::kLayerNorm;
  add_sizes("hadamard", hadamard);
  operations.back().needs = optional_operation::kHadamard;
  add_sizes("rope", rope);

  using enum RouterSpec::Scoring;
  operations.push_back({"route",
                        kRounding,
                        {[](Backend& backend) { return route(backend, {}, Choice::kByScore); },
                         [](Backend& backend) {
                           return route(backend, {kSoftmax, 8, 3, 1, false, 16}, Choice::kByScore);
                         },
                         [](Backend& backend) {
                           return route(backend, {kSigmoid, 8, 4, 2, true, 2.5}, Choice::kBiased);
                         }},
                        true});
  operations.back().quick_gpu_cases = {1, 2};

  // The widest logits overflow and underflow a careless softplus.
  Operation& v4 = operations.emplace_back(Operation{"route_by_token", kRounding, {}, true, {0, 2}});
  v4.needs = optional_operation::kRouteByToken;
  for (const Choice choice : {Choice::kBiased, Choice::kByToken}) {
    for (const float spread : {3.0F, 200.0F}) {
      v4.cases.emplace_back([=](Backend& backend) {
        return route(backend, {kSqrtSoftplus, 1, 1, 2, true, 1.5}, choice, spread);
      });
    }
  }
}

}  // namespace abyssal::check
