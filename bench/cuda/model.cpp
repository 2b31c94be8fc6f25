// A whole model: right in exact mode, and how fast with 4-bit weights.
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

// The likeliest tokens' log-probabilities at each step of three sequences that cross a page.
check::Outcome decode_exactly(const ModelSource& model, const Way& way) {
  constexpr int kBest = 20;
  Engine engine(model, options_for(way, "f32", "f32", 512));
  std::vector<Request> requests(3);
  for (int length = 2; Request & request : requests) {
    request.prompt.resize(std::exchange(length, length + 29));
    std::iota(request.prompt.begin(), request.prompt.end(), 100);
    request.max_tokens = 8;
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

}  // namespace

bool time_model(const Card& card, const ModelSource& model) {
  ModelSource cut = model;
  if (auto* shape = std::get_if<Shape>(&cut)) shape->layers = 2;
  const check::Outcome expected = decode_exactly(cut, kCpu);
  const int tokens = card.small ? 2 : 64;
  bool passed = true;
  for (const Way& way : kWays) {
    const double distance = check::distance(expected, decode_exactly(cut, way));
    passed &= distance < 1e-4;
    std::printf("%-26s %.1e from the CPU%s; tokens/s:", way.name, distance,
                distance < 1e-4 ? "" : ", WRONG");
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
