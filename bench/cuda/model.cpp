// A whole model: right in exact mode, and with 4-bit weights both right and how fast.
#include <cinttypes>
#include <cmath>
#include <cstdio>
#include <numeric>

#include "bench.h"
#include "check/suite.h"
#include "core/error.h"

namespace abyssal::bench {
namespace {

struct Way {
  const char* name;
  const char* device;
  const char* experts;
  bool graphs;
  bool shares = false;  // A quarter of the experts are hot, and prompts stream others.
};

constexpr Way kCpu = {"CPU", "cpu", "auto", false};
constexpr Way kWays[] = {{"eager", "cuda", "gpu", false},
                         {"replayed", "cuda", "gpu", true},
                         {"experts on the CPU", "cuda", "cpu", true},
                         {"hot and streamed", "cuda", "cpu", true, true}};

Options options_for(const ModelSource& model, const Way& way, const char* weights,
                    const char* cache, int context) {
  Options options;
  options.weights = weights;
  options.cache = cache;
  options.device = way.device;
  options.experts = way.experts;
  options.graphs = way.graphs;
  options.max_context = context;
  options.stream_rows = way.shares ? 3 : 0;  // So few that the shortest prompts do.
  if (way.shares) options.hot_experts = describe(model, options).memory.host_weights / 4;
  return options;
}

// The likeliest tokens' log-probabilities at each step of three sequences. With lengths 29
// apart, the last crosses a page.
check::Outcome decode_exactly(const ModelSource& model, const Way& way, int apart) {
  constexpr int kBest = 20;
  Engine engine(model, options_for(model, way, "f32", "f32", 1024));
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
  Options options = options_for(model, way, "q4", "bf16", 512);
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

// A profile waits after each operation, so it is a second run.
void time_streaming(Benchmark& benchmark, const Workload& prompt, const Ceilings& ceilings) {
  const ExpertShares before = benchmark.expert_shares();
  const double rate = benchmark.tokens_per_second(prompt);
  const ExpertShares after = benchmark.expert_shares();
  double in_experts = 0;
  for (const OperationProfile& each : benchmark.profile(prompt, ceilings))
    in_experts += each.operation == "experts in RAM" ? each.seconds : 0;
  const auto link_seconds = [&](const ExpertShares& from, const ExpertShares& to) {
    return static_cast<double>(to.streamed_bytes - from.streamed_bytes) / to.link_bytes_per_second;
  };
  std::printf(
      "  link %.1f GB/s, with %s pinned; busy for %.0f%% of the prompt, and %.0f%% of its experts' "
      "time\n",
      after.link_bytes_per_second / 1e9, format_bytes(after.pinned_bytes).c_str(),
      100 * link_seconds(before, after) * rate / prompt.tokens,
      100 * link_seconds(after, benchmark.expert_shares()) / in_experts);
  std::printf(
      "  the prompt's choices: %" PRId64 " hot, %" PRId64 " streamed, %" PRId64 " on the CPU\n",
      after.hot_choices - before.hot_choices, after.streamed_choices - before.streamed_choices,
      after.cpu_choices - before.cpu_choices);
}

}  // namespace

bool check_model(const Card& card, const ModelSource& exact, const ModelSource& q4) {
  const int apart = card.small ? 2 : 29;
  const int prompt = card.small ? 9 : 200;
  const check::Outcome expected = decode_exactly(exact, kCpu, apart);
  const std::vector<float> expected_rounded = rounded_logits(q4, kCpu, prompt);
  bool passed = true;
  for (const Way& way : std::span(kWays).last(card.small ? 1 : std::size(kWays))) {
    const double error = check::distance(expected, decode_exactly(exact, way, apart));
    const double rounded =
        typical_distance(expected_rounded, rounded_logits(q4, way, prompt), prompt);
    const bool right = error < 1e-4 && rounded < 0.05;
    passed &= right;
    std::printf("  %-20s f32 %.1e and q4 %.1e from the CPU%s\n", way.name, error, rounded,
                right ? "" : ", WRONG");
  }
  return passed;
}

bool time_model(const Card& card, const ModelSource& model) {
  ModelSource cut = model;
  if (auto* shape = std::get_if<Shape>(&cut)) shape->layers = 2;
  const bool passed = check_model(card, cut, cut);
  const int tokens = card.small ? 1 : 64;
  const Workload prompt{Phase::kPrefill, card.small ? 16 : 4096};
  std::printf("%-22s %12s %12s %12s\n", "q4, tokens/s", "prefill", "decode", "decode x 8");
  for (const Way& way : kWays) {
    Options options = options_for(model, way, "q4", "bf16", 4096);
    if (way.shares) options.stream_rows = {};
    Benchmark benchmark(model, options);
    std::printf("%-22s", way.name);
    for (const Workload& work :
         {prompt, Workload{Phase::kDecode, tokens}, Workload{Phase::kDecode, tokens, 0, 8}}) {
      benchmark.tokens_per_second({work.phase, ceil_div(work.tokens, 8), 0, work.batch});
      std::printf(" %12.0f", benchmark.tokens_per_second(work));
    }
    std::printf("\n");
    if (benchmark.info().streams_experts) time_streaming(benchmark, prompt, card.ceilings);
  }
  return passed;
}

}  // namespace abyssal::bench
