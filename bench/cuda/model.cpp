// A whole model: right in exact mode, and with 4-bit weights both right and how fast.
#include <cmath>
#include <cstdio>
#include <numeric>

#include "bench.h"
#include "check/suite.h"

namespace abyssal::bench {
namespace {

struct Way {
  const char* name;
  const char* device;
  const char* experts;
  bool graphs;
};

constexpr Way kCpu = {"CPU", "cpu", "auto", false};
constexpr Way kWays[] = {{"eager", "cuda", "gpu", false},
                         {"replayed", "cuda", "gpu", true},
                         {"replayed, experts in RAM", "cuda", "cpu", true}};

Options options_for(const Way& way, const char* weights, const char* cache, int context) {
  Options options;
  options.weights = weights;
  options.cache = cache;
  options.device = way.device;
  options.experts = way.experts;
  options.graphs = way.graphs;
  options.max_context = context;
  return options;
}

// The likeliest tokens' log-probabilities at each step of three sequences. With lengths 29
// apart, the last crosses a page.
check::Outcome decode_exactly(const ModelSource& model, const Way& way, int apart) {
  constexpr int kBest = 20;
  Engine engine(model, options_for(way, "f32", "f32", 512));
  std::vector<Request> requests(3);
  for (int length = 2; Request & request : requests) {
    request.prompt.resize(std::exchange(length, length + apart));
    std::iota(request.prompt.begin(), request.prompt.end(), 100);
    request.max_tokens = std::min(8, apart + 1);
    request.ignore_eos = true;
    request.logprobs = kBest;
    request.sampling.temperature = 0;
  }
  check::Outcome outcome{{}, kBest};
  for (const Completion& completion : engine.generate(requests)) {
    for (const Logprobs& step : completion.logprobs) {
      for (const TokenLogprob& each : step.best) outcome.values.push_back(each.logprob);
    }
  }
  return outcome;
}

// The exact mode uses no tensor core. These are a prompt's rows, and then those of a decode step.
std::vector<float> rounded_logits(const ModelSource& model, const Way& way, int prompt) {
  Options options = options_for(way, "q4", "bf16", 512);
  options.prefill_chunk = prompt;
  std::vector<Token> tokens(prompt + kMaxDecodeRows);
  std::iota(tokens.begin(), tokens.end(), 100);
  return Engine(model, options).logits(tokens);
}

// The worse of those two parts' median rows, since rounding may send a row to other experts.
double typical_distance(std::span<const float> expected, std::span<const float> actual,
                        int prompt) {
  const int rows = prompt + kMaxDecodeRows;
  const auto width = static_cast<int>(expected.size() / rows);
  const auto row_of = [&](std::span<const float> all, int64_t row) {
    const std::span own = all.subspan(row * width, width);
    return check::Outcome{{own.begin(), own.end()}, width};
  };
  std::vector<double> each(rows);
  for (int i = 0; i < rows; ++i) each[i] = check::distance(row_of(expected, i), row_of(actual, i));
  std::sort(each.begin(), each.begin() + prompt);
  std::sort(each.begin() + prompt, each.end());
  return std::max(each[prompt / 2], each[prompt + kMaxDecodeRows / 2]);
}

}  // namespace

bool time_model(const Card& card, const ModelSource& model) {
  ModelSource cut = model;
  if (auto* shape = std::get_if<Shape>(&cut)) shape->layers = 2;
  const int apart = card.small ? 2 : 29;
  const int prompt = card.small ? 9 : 200;
  const check::Outcome expected = decode_exactly(cut, kCpu, apart);
  const std::vector<float> expected_rounded = rounded_logits(cut, kCpu, prompt);
  const int tokens = card.small ? 1 : 64;
  bool passed = true;
  for (const Way& way : kWays) {
    const double exact = check::distance(expected, decode_exactly(cut, way, apart));
    const double rounded =
        typical_distance(expected_rounded, rounded_logits(cut, way, prompt), prompt);
    const bool right = exact < 1e-4 && rounded < 0.05;
    passed &= right;
    std::printf("%-26s f32 %.1e and q4 %.1e from the CPU%s; tokens/s:", way.name, exact, rounded,
                right ? "" : ", WRONG");
    Benchmark benchmark(model, options_for(way, "q4", "bf16", 4096));
    for (const Workload& work :
         {Workload{Phase::kPrefill, 8 * tokens}, Workload{Phase::kDecode, tokens},
          Workload{Phase::kDecode, tokens, 0, 8}}) {
      benchmark.tokens_per_second(work);
      std::printf(" %s x %d %.0f", work.phase == Phase::kPrefill ? "prefill" : "decode", work.batch,
                  benchmark.tokens_per_second(work));
    }
    std::printf("\n");
  }
  return passed;
}

}  // namespace abyssal::bench
