#include "tiny_engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "checkpoint/random_source.h"
#include "model/weight_table.h"
#include "weights/converter.h"

namespace abyssal {
namespace {

class PoisonedReader final : public TensorReader {
 public:
  PoisonedReader(std::unique_ptr<TensorReader> sound, int64_t columns)
      : TensorReader(sound->encoding()), sound_(std::move(sound)), columns_(columns) {}

  void read(ReadBuffer& buffer, int first_row, int rows, float* codes,
            float* scales) const override {
    sound_->read(buffer, first_row, rows, codes, scales);
    if (kPoison >= first_row && kPoison < first_row + rows)
      codes[(kPoison - first_row) * columns_] = NAN;
  }

 private:
  std::unique_ptr<TensorReader> sound_;
  int64_t columns_;
};

class PoisonedSource final : public WeightSource {
 public:
  explicit PoisonedSource(const ModelConfig& config) : sound_(config.storage, config.layers()) {}

  std::unique_ptr<TensorReader> open(const Part& part, Role role) override {
    if (role != Role::kEmbedding) return sound_.open(part, role);
    return std::make_unique<PoisonedReader>(sound_.open(part, role), part.columns);
  }
  std::unique_ptr<RowReader> open_rows(const Part& part) override { return sound_.open_rows(part); }
  std::string fingerprint() const override { return ""; }

 private:
  RandomSource sound_;
};

std::vector<double> by_token(const Logprobs& row) {
  std::vector<double> values(kTinyVocab, NAN);
  for (const auto [token, logprob] : row.best) values.at(token) = logprob;
  return values;
}

double mean_of(const std::vector<double>& values) {
  return std::accumulate(values.begin(), values.end(), 0.0) / kTinyVocab;
}

}  // namespace

TinyCheckpoint::TinyCheckpoint(const std::string& changes, WeightFormat format, int threads) {
  const std::string drafting =
      R"({"num_nextn_predict_layers": 1, "vocab_size": )" + std::to_string(kTinyVocab) + "}";
  const std::string text = with_changes(with_changes(kTinyConfig, drafting), changes);
  const ModelConfig config = parse_config(text, "tiny");
  PoisonedSource poisoned(config);
  RandomSource plain(config.storage, config.layers());
  WeightSource& source =
      format == WeightFormat::kF32 ? static_cast<WeightSource&>(poisoned) : plain;
  write_converted(folder_.path(), plan_weights(weight_table(config), source, format), source,
                  {{"config.json", text}}, threads, {});
}

Options serving(int pages, int chunk) {
  Options options;
  options.weights = options.cache = "f32";
  options.threads = 1;
  options.prefill_chunk = chunk;
  options.max_context = 64 * pages;
  options.draft_tokens = 2;
  options.prefix_cache = true;
  return options;
}

std::vector<Token> random_tokens(int count, int seed) {
  std::mt19937 generator(seed);
  std::vector<Token> tokens(count);
  std::ranges::generate(tokens, [&] { return static_cast<Token>(generator() % kPoison); });
  return tokens;
}

std::vector<Token> joined(std::span<const Token> first, std::span<const Token> second) {
  std::vector<Token> tokens(first.begin(), first.end());
  tokens.insert(tokens.end(), second.begin(), second.end());
  return tokens;
}

Request request_for(std::vector<Token> prompt, int max_tokens, int seed) {
  Request request;
  request.prompt = std::move(prompt);
  request.max_tokens = max_tokens;
  request.ignore_eos = true;
  request.logprobs = kTinyVocab;
  request.sampling.temperature = 8;
  request.sampling.seed = seed;
  request.sampling.logit_bias = {{kPoison, -1e6}};
  return request;
}

std::vector<Event> Transcript::step(Engine& engine) {
  std::vector<Event> events = engine.step();
  for (const Event& event : events) {
    Completion& completion = completions[event.request];
    EXPECT_EQ(completion.finish_reason, FinishReason::kNone) << "an event came after the last";
    completion.finish_reason = event.finish_reason;
    if (!event.token) {
      errors[event.request] = event.error;
      continue;
    }
    completion.token_ids.push_back(*event.token);
    completion.logprobs.push_back(event.logprobs.value_or(Logprobs{}));
    completion.cached_tokens += event.cached_tokens;
    completion.prompt_logprobs.insert(completion.prompt_logprobs.end(),
                                      event.prompt_logprobs.begin(), event.prompt_logprobs.end());
    if (event.draft_accepted) completion.drafts.push_back({1, 1});
  }
  return events;
}

void Transcript::finish(Engine& engine) {
  while (!engine.idle()) step(engine);
}

double distance(std::span<const Logprobs> expected, std::span<const Logprobs> actual) {
  if (expected.size() != actual.size()) return INFINITY;
  double worst = 0;
  for (size_t row = 0; row < expected.size(); ++row) {
    const std::vector<double> a = by_token(expected[row]);
    const std::vector<double> b = by_token(actual[row]);
    const double mean = mean_of(a);
    const double shift = mean_of(b) - mean;
    if (!std::isfinite(shift) || expected[row].chosen.token != actual[row].chosen.token)
      return INFINITY;
    double error = 0;
    double size = 0;
    for (size_t token = 0; token < a.size(); ++token) {
      error += std::pow(b[token] - shift - a[token], 2);
      size += std::pow(a[token] - mean, 2);
    }
    worst = std::max(worst, std::sqrt(error / size));
  }
  return worst;
}

testing::AssertionResult agree(const Completion& expected, const Completion& actual,
                               double tolerance) {
  if (expected.token_ids.empty() || expected.token_ids != actual.token_ids) {
    return testing::AssertionFailure() << testing::PrintToString(actual.token_ids) << " are not "
                                       << testing::PrintToString(expected.token_ids);
  }
  const double worst = std::max(distance(expected.logprobs, actual.logprobs),
                                distance(expected.prompt_logprobs, actual.prompt_logprobs));
  if (worst <= tolerance) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "the logits differ by " << worst;
}

int accepted_drafts(const Completion& completion) {
  int total = 0;
  for (const DraftCount& count : completion.drafts) total += count.accepted;
  return total;
}

}  // namespace abyssal
