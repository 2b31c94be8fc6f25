#include "backend/reference/reference_backend.h"
#include "check/cases.h"
#include "core/error.h"
#include "core/random.h"
#include "formats/names.h"

namespace abyssal::check {
namespace {

// An activation that differs in its last bit can round to the next int8 code on its way into a
// second product. That moves one of n inputs by about 1/40 of their size, and the result by 1/(40
// sqrt n). The next BF16 number is nearer than that.
constexpr double kRequantized = 4e-3;

// The most that rounding to BF16 moves a result. An MLP does that to gate, up and down, and may
// then round its hidden values the other way.
constexpr double kBf16Result = 0x1p-8;
constexpr double kBf16Results = 4 * kBf16Result;

Case linear(const MatrixLayout& layout, int rows, float limit = 1) {
  return [=](Backend& backend) {
    Operands make(backend);
    const auto weight = make.matrix(layout);
    const Tensor out = make.poisoned(rows, layout.heads, layout.rows);
    backend.linear(make.random(rows, layout.heads, layout.columns, limit), *weight, out);
    return make.outcome(out);
  };
}

Case norm_and_linear(WeightFormat format, int rows, int columns) {
  return [=](Backend& backend) {
    Operands make(backend);
    const auto weight = make.matrix({format, 1, 24, columns});
    const Tensor x = make.random(rows, 1, columns);
    const Tensor out = make.poisoned(rows, 1, 24);
    backend.norm_and_linear(
        {x, make.random(1, 1, columns), 1e-3F, x, make.random(rows, 1, columns)}, *weight, out);
    return make.outcome(out);
  };
}

// Lone panels, runs longer than a tile, and the last panel, which is short.
Case linear_in_part(WeightFormat format, int rows) {
  return [=](Backend& backend) {
    constexpr int kPanels = 900;
    std::vector<int32_t> panels;
    for (int i = 1; i < kPanels; ++i) {
      if (i > 40 || i % 7 == 1 || i % 5 == 0) panels.push_back(i);
    }
    Operands make(backend);
    const auto weight = make.matrix({format, 1, kPanels * kPanelRows - 3, 32});
    const Tensor out = make.poisoned(rows, 1, weight->layout().rows);
    backend.linear_in_part(make.random(rows, 1, 32), *weight, panels, out);
    Outcome outcome = make.outcome(out);
    std::ranges::replace(outcome.values, kLeftOut, 9.0F);  // Or it would hide the others.
    return outcome;
  };
}

// GGUF files give an MLP's matrices types of their own.
struct MlpFormats {
  MlpFormats(WeightFormat all) : MlpFormats(all, all, all) {}  // NOLINT(*-explicit-constructor)
  MlpFormats(WeightFormat gate, WeightFormat up, WeightFormat down)
      : gate(gate), up(up), down(down) {}

  WeightFormat gate;
  WeightFormat up;
  WeightFormat down;
};

Mlp make_mlp(Operands& make, MlpFormats formats, int hidden, int width, float limit,
             bool for_cpu = false) {
  return {make.matrix({formats.gate, 1, width, hidden}, for_cpu),
          make.matrix({formats.up, 1, width, hidden}, for_cpu),
          make.matrix({formats.down, 1, hidden, width}, for_cpu), limit};
}

Case mlp(WeightFormat format, int rows, int hidden, int width, float limit = INFINITY) {
  return [=](Backend& backend) {
    Operands make(backend);
    const Mlp weights = make_mlp(make, format, hidden, width, limit);
    const Tensor out = make.poisoned(rows, 1, hidden);
    backend.mlp(make.random(rows, 1, hidden), weights, out);
    return make.outcome(out);
  };
}

struct ExpertProblem {
  static constexpr int kHidden = 72;
  static constexpr int kWidth = 160;
  static constexpr int kExperts = 8;

  MlpFormats formats;
  std::optional<WeightFormat> shared_format;
  int rows;
  int first_expert = 0;  // If not 0, some of those chosen are another rank's.
  float limit = INFINITY;
  int shared_width = 200;
  bool in_ram = false;  // If the device can leave them there.

  // Expert 0 takes every row, the last takes none, and the others share the rest.
  Outcome operator()(Backend& backend) const {
    const bool offloads = in_ram && backend.capabilities().offloads;
    if (offloads) offload(backend);
    Operands make(backend);
    std::vector<Mlp> routed(kExperts);
    for (Mlp& expert : routed) expert = make_mlp(make, formats, kHidden, kWidth, limit, offloads);
    const Mlp shared =
        make_mlp(make, shared_format.value_or(formats.gate), kHidden, shared_width, limit);
    std::vector<int32_t> chosen;
    for (int row = 0; row < rows; ++row) {
      const auto draw = static_cast<int32_t>(random_bits(0, row) % 9);
      chosen.insert(chosen.end(), {4 + draw / 3, 0, 1 + draw % 3});
    }
    std::vector<float> weights(chosen.size());
    fill_random(1, 1, weights.data(), std::ssize(weights));
    std::vector<float> inputs(int64_t{rows} * kHidden);
    fill_random(2, 1, inputs.data(), std::ssize(inputs));

    const std::unique_ptr<Buffer> directory = backend.list_experts(routed);
    if (offloads) backend.finish_loading();
    const ExpertWork work{in_ram ? make.contiguous(rows, inputs) : make.random(rows, 1, kHidden),
                          {make.indices(rows, chosen), make.contiguous(rows, weights)},
                          routed,
                          shared_format ? &shared : nullptr,
                          directory.get(),
                          first_expert,
                          nullptr,
                          offloads};
    const Tensor out = make.poisoned(rows, 1, kHidden);
    backend.begin_experts(work);
    backend.finish_experts(work, out);
    return make.outcome(out);
  }

  // The first expert is hot, those with a third of the rows come two at a time, and the CPU has the
  // rest.
  void offload(Backend& backend) const {
    const auto bytes = [](const MatrixLayout& layout) { return round_up(layout.bytes(), 64); };
    const int64_t expert = bytes({formats.gate, 1, kWidth, kHidden}) +
                           bytes({formats.up, 1, kWidth, kHidden}) +
                           bytes({formats.down, 1, kHidden, kWidth});
    backend.offload_to(std::make_unique<ReferenceBackend>(1, backend.capabilities().rounding),
                       {expert, 2 * expert, rows / 3});
    reserve(backend);
  }
};

Case experts(MlpFormats formats, std::optional<WeightFormat> shared_format, int rows,
             int first_expert = 0, float limit = INFINITY) {
  return ExpertProblem{formats, shared_format, rows, first_expert, limit};
}

// A GPU then runs the shared expert as one more of the others.
Case experts_alike(WeightFormat format, int rows, int first_expert = 0) {
  return ExpertProblem{format, format, rows, first_expert, INFINITY, ExpertProblem::kWidth};
}

Case experts_in_ram(MlpFormats formats, int rows, int first_expert = 0) {
  return ExpertProblem{formats,  formats.gate,          rows, first_expert,
                       INFINITY, ExpertProblem::kWidth, true};
}

// Only their unpacking is new, so experts and MLPs need few cases of their own.
void add_gguf_operation(WeightFormat format, std::vector<Operation>& operations) {
  std::vector<Case> products;
  for (int rows = 1; rows <= 20; ++rows) products.push_back(linear({format, 1, 24, 64}, rows));
  for (const int rows : {1, 3, 37}) {
    products.push_back(linear({format, 1, 75, 1376, kMaxBlockGroup}, rows));
    products.push_back(linear({format, 3, 40, 192, rows == 1 ? kBlockColumns : 64}, rows));
  }
  operations.push_back(
      {concat("linear ", name_of(format)), kRounding, std::move(products), false, {0, 3, 6}});
  operations.back().weights = format;
  operations.back().quick_gpu_cases = {8};
  if (format == WeightFormat::kMxfp4) operations.back().whole_bf16_tolerance = kBf16Result;
}

}  // namespace

void add_product_operations(std::vector<Operation>& operations) {
  using enum WeightFormat;
  for (const FormatTraits& each : kFormats) {
    if (!is_rounded_to(each.format)) add_gguf_operation(each.format, operations);
  }
  for (const WeightFormat format : {kQ4, kQ8, kFp8, kBf16, kF16, kF32}) {
    std::vector<Case> products;
    // The number of rows picks the path.
    for (int rows = 1; rows <= 130; ++rows) products.push_back(linear({format, 1, 24, 64}, rows));
    products.push_back(linear({format, 1, 24, 330}, 17));  // More than one chunk of columns.
    std::vector<size_t> tiny_blocks;
    for (const int rows : {1, 2, 7, 70}) {
      products.push_back(linear({format, 1, 203, 1376}, rows));
      products.push_back(linear({format, 1, 1100, 45}, rows));
      products.push_back(linear({format, 5, 40, 192, format == kFp8 ? 64 : kMaxScaleGroup}, rows));
      products.push_back(linear({format, 1, 32, 256}, rows, 1e6));  // Sums far past FP16's range.
      if (format != kFp8) continue;
      tiny_blocks.push_back(products.size());
      products.push_back(linear({format, 2, 20, 37, rows == 2 ? 1 : 8}, rows));
    }
    operations.push_back({concat("linear ", name_of(format)),
                          kRounding,
                          std::move(products),
                          false,
                          {0, 1, 2, 3, 19, 130}});
    const bool narrow = format != kF16 && format != kF32;
    if (narrow) operations.back().whole_bf16_tolerance = kBf16Result;
    operations.back().quick_gpu_cases = tiny_blocks;
    // Enough heads to fill a large GPU with its widest tiles.
    operations.back().quick_gpu_cases.push_back(operations.back().cases.size());
    operations.back().cases.push_back(linear({format, 100, 20, 32}, 40));

    const double tolerance = is_integer(format) ? kRequantized : kRounding;
    const double bf16_tolerance = format == kFp8 || format == kBf16 ? kRequantized : tolerance;
    operations.push_back(
        {concat("mlp ", name_of(format)),
         tolerance,
         {mlp(format, 1, 96, 1376), mlp(format, 5, 50, 177), mlp(format, 140, 64, 160)},
         false,
         format == kQ4 ? std::vector<size_t>{1} : std::vector<size_t>{},
         bf16_tolerance});
    if (narrow) operations.back().whole_bf16_tolerance = kBf16Results;
    operations.push_back(
        {concat("experts ", name_of(format)),
         tolerance,
         {experts(format, format, 1), experts(format, kBf16, 9), experts(format, {}, 3),
          experts(format, format, 135), experts(format, {}, 9, 5), experts(format, format, 9, -5),
          experts(format, {}, 2, 8), experts_alike(format, 3, 5), experts_alike(format, 20)},
         false,
         {},
         kRequantized});
    operations.back().whole_bf16_tolerance = kBf16Results;  // One shared expert is BF16.
    if (format == kQ4 || format == kFp8) operations.back().quick_gpu_cases = {1, 7};
  }

  operations.push_back(
      {"experts of mixed types",
       kRequantized,
       {experts({kQ2K, kQ4K, kIq2Xxs}, {}, 66), experts({kQ6K, kQ8T, kQ3K}, {}, 66),
        experts({kIq1S, kIq1S, kIq3Xxs}, kQ5K, 1), experts({kMxfp4, kIq4Ks, kQ2K}, kIq2K, 9, 5)}});
  operations.back().weights = kQ2K;
  operations.back().quick_gpu_cases = {0, 1};  // They take the widest tiles on any card.

  operations.push_back({"experts in RAM",
                        kRounding,
                        {experts_in_ram(kF32, 18), experts_in_ram(kF32, 100, 1)},
                        true});
  operations.back().quick_gpu_cases = {0};
  operations.push_back({"experts of mixed types in RAM",
                        kRequantized,
                        {experts_in_ram({kIq1S, kQ4K, kIq3Xxs}, 66), experts_in_ram(kMxfp4, 30, 1)},
                        true});
  operations.back().weights = kQ2K;

  for (const WeightFormat format : {kQ4, kQ4K, kBf16, kF16, kF32}) {
    const bool rounds = is_integer(format);
    operations.push_back({concat("norm_and_linear ", name_of(format)),
                          rounds ? kRequantized : kRounding,
                          {norm_and_linear(format, 2, 330), norm_and_linear(format, 1, 4040),
                           norm_and_linear(format, 11, 2100)}});
    operations.back().weights = format;
    if (format == kBf16) operations.back().bf16_tolerance = kRequantized;
    if (rounds || format == kBf16) operations.back().whole_bf16_tolerance = kBf16Results;
    if (format == kQ4) operations.back().quick_gpu_cases = {1};
  }

  operations.push_back(
      {"linear_in_part", kRounding, {linear_in_part(kQ4, 1), linear_in_part(kF32, 2)}});
  operations.back().needs = optional_operation::kLinearInPart;

  constexpr float kLimit = 0.5;  // Four in ten products pass it.
  operations.push_back({"clamped experts",
                        kRounding,
                        {mlp(kF32, 5, 50, 177, kLimit), experts(kF32, kF32, 1, 0, kLimit),
                         experts(kF32, kF32, 135, 0, kLimit)}});
  operations.back().needs = optional_operation::kClampedSwiglu;
}

}  // namespace abyssal::check
