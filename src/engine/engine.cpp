#include "abyssal/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <unordered_map>

#include "core/error.h"
#include "core/system.h"
#include "engine/runner.h"
#include "engine/sampler.h"
#include "engine/scheduler.h"

namespace abyssal {
namespace {

constexpr int kMaxLogprobs = 100;

// What a request needs once its tokens are with the scheduler.
struct Generation {
  Sampler sampler;
  size_t prompt_size;
  size_t final_size;
  std::vector<Token> stop_tokens;  // Sorted.
  std::optional<int> logprobs;
};

void check_ids(std::span<const Token> tokens, const ModelInfo& info) {
  const int vocab = info.architecture.vocab_size;
  for (const Token token : tokens) {
    require(token >= 0 && token < vocab, "token id ", token, " is outside the vocabulary of 0 to ",
            vocab - 1);
  }
}

// The longest that one sequence may be. The cache can be larger than the model's limit, for
// batches.
struct Context {
  explicit Context(const ModelInfo& info)
      : tokens(std::min(info.max_context, info.architecture.max_positions)),
        origin(info.max_context < info.architecture.max_positions
                   ? "max_context"
                   : "the config's max_position_embeddings") {}

  size_t tokens;
  const char* origin;
};

Generation admit(const Request& request, const ModelInfo& info) {
  const size_t size = request.prompt.size();
  const auto [context, origin] = Context(info);
  require(size > 0, "the prompt is empty");
  require(size < context, "the prompt has ", size, " tokens, which leaves no room in a context of ",
          context, " (", origin, ")");
  check_ids(request.prompt, info);
  check_ids(request.stop_token_ids, info);
  const int max_tokens = request.max_tokens.value_or(info.max_context);
  require(max_tokens >= 1, "max_tokens must be at least 1, not ", max_tokens);
  const int logprobs = request.logprobs.value_or(0);
  require(logprobs >= 0 && logprobs <= kMaxLogprobs, "logprobs must be from 0 to ", kMaxLogprobs,
          ", not ", logprobs);

  std::vector<Token> stops = request.stop_token_ids;
  if (!request.ignore_eos)
    stops.insert(stops.end(), info.stop_token_ids.begin(), info.stop_token_ids.end());
  std::ranges::sort(stops);
  return {Sampler(request.sampling, info.default_sampling), size,
          std::min(size + max_tokens, context), std::move(stops), request.logprobs};
}

constexpr const char* kNotFinite =
    "the model's logits are NaN or infinite, so its weights are probably damaged";

Event next_event(RequestId id, const Generation& generation, std::span<const Token> tokens,
                 std::span<const float> logits) {
  Event event;
  event.request = id;
  if (!std::isfinite(max_magnitude(logits))) {
    event.finish_reason = FinishReason::kError;
    event.error = kNotFinite;
    return event;
  }
  const Token token = generation.sampler.sample(logits, tokens, generation.prompt_size);
  event.token = token;
  if (generation.logprobs) {
    const double log_total = log_sum_exp(logits);
    event.logprobs = {{token, static_cast<float>(logits[token] - log_total)},
                      best_logprobs(logits, log_total, *generation.logprobs)};
  }
  if (std::ranges::binary_search(generation.stop_tokens, token)) {
    event.finish_reason = FinishReason::kStop;
  } else if (tokens.size() + 1 == generation.final_size) {
    event.finish_reason = FinishReason::kLength;
  }
  return event;
}

}  // namespace

struct Engine::Impl {
  Impl(const ModelSource& model, const Options& options, const Progress& progress)
      : runner(model, options, progress),
        scheduler(runner.pages(), runner.info().prefill_chunk, runner.info().max_sequences) {}

  Runner runner;
  Scheduler scheduler;
  std::unordered_map<RequestId, Generation> generations;
  RequestId next_id = 0;
};

Engine::Engine(const ModelSource& model, const Options& options, const Progress& progress)
    : impl_(std::make_unique<Impl>(model, options, progress)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const ModelInfo& Engine::info() const { return impl_->runner.info(); }

bool Engine::idle() const { return impl_->scheduler.empty(); }

RequestId Engine::submit(Request request) {
  impl_->generations.emplace(impl_->next_id, admit(request, info()));
  impl_->scheduler.add(impl_->next_id, std::move(request.prompt));
  return impl_->next_id++;
}

void Engine::cancel(RequestId request) {
  if (impl_->generations.erase(request) > 0) impl_->scheduler.remove(request);
}

std::vector<Event> Engine::step() {
  if (idle()) return {};
  Scheduler& scheduler = impl_->scheduler;
  const Scheduler::Step step = scheduler.schedule();
  std::vector<Event> events;
  impl_->runner.run(step.batch, [&](int output, std::span<const float> logits) {
    const RequestId id = step.outputs[output];
    events.push_back(next_event(id, impl_->generations.at(id), scheduler.tokens(id), logits));
  });
  for (const Event& event : events) {
    if (event.finish_reason == FinishReason::kNone) {
      scheduler.append(event.request, *event.token);
    } else {
      cancel(event.request);
    }
  }
  return events;
}

std::vector<Completion> Engine::generate(const std::vector<Request>& requests) {
  require(idle(), "generate needs an idle engine, but requests are queued");
  const RequestId first = impl_->next_id;
  std::vector<Completion> completions(requests.size());
  try {
    for (const Request& request : requests) submit(request);
    while (!idle()) {
      for (Event& event : step()) {
        require(event.token.has_value(), event.error);
        Completion& completion = completions[event.request - first];
        completion.token_ids.push_back(*event.token);
        if (event.logprobs) completion.logprobs.push_back(*std::move(event.logprobs));
        completion.finish_reason = event.finish_reason;
      }
    }
  } catch (...) {
    for (RequestId id = first; id < impl_->next_id; ++id) cancel(id);
    throw;
  }
  return completions;
}

std::vector<float> Engine::logits(std::span<const Token> tokens, const Progress& progress) {
  const int64_t count = std::ssize(tokens);
  const int64_t vocab = info().architecture.vocab_size;
  require(count > 0, "the prompt is empty");
  const auto [context, origin] = Context(info());
  require(tokens.size() <= context, "the prompt has ", count, " tokens, more than the context of ",
          context, " (", origin, ")");
  check_ids(tokens, info());
  const int64_t bytes = count * vocab * int64_t{sizeof(float)};
  require(bytes <= available_memory(), "the logits of ", count, " tokens need ",
          format_bytes(bytes), ", which is more memory than is available");

  impl_->scheduler.preempt_all();
  std::vector<PageId> pages(ceil_div(count, kPageTokens));
  std::iota(pages.begin(), pages.end(), 0);
  std::vector<float> all;
  all.reserve(count * vocab);
  for (int done = 0; done < count;) {
    Batch batch;
    batch.append(tokens.subspan(done, std::min<int64_t>(info().prefill_chunk, count - done)), done,
                 pages);
    batch.output_rows.resize(batch.rows());
    std::iota(batch.output_rows.begin(), batch.output_rows.end(), 0);
    impl_->runner.run(batch, [&](int, std::span<const float> logits) {
      require(std::isfinite(max_magnitude(logits)), kNotFinite);
      all.insert(all.end(), logits.begin(), logits.end());
    });
    done += batch.rows();
    if (progress) progress(done, count);
  }
  return all;
}

}  // namespace abyssal
