#include "abyssal/engine.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/error.h"
#include "core/system.h"
#include "engine/engine_core.h"
#include "engine/fixed_pages.h"

namespace abyssal {
namespace {

void add_event(Completion& completion, Event& event) {
  require(event.token.has_value(), event.error);
  if (completion.token_ids.empty()) {
    completion.cached_tokens = event.cached_tokens;
    completion.prompt_logprobs = std::move(event.prompt_logprobs);
  }
  completion.token_ids.push_back(*event.token);
  if (event.logprobs) completion.logprobs.push_back(*std::move(event.logprobs));
  completion.finish_reason = event.finish_reason;
  if (event.draft == 0) return;
  if (event.draft > std::ssize(completion.drafts)) completion.drafts.resize(event.draft);
  completion.drafts[event.draft - 1].checked += 1;
  completion.drafts[event.draft - 1].accepted += event.draft_accepted ? 1 : 0;
}

}  // namespace

struct Engine::Impl {
  Impl(const ModelSource& model, const Options& options, const Progress& progress)
      : runner(model, options, progress), core(runner), memory(options.memory) {}

  // Takes the cache from the requests, and calls body(batch) for every `chunks` chunks of the
  // tokens. The pages have room for `spare` more.
  template <typename Body>
  void for_each_batch(std::span<const Token> tokens, int chunks, int spare, const Body& body) {
    core.release_cache();
    const int length = static_cast<int>(tokens.size()) + spare;
    const FixedPages pages(runner.capacity(), ceil_div(length, runner.paging().page_tokens));
    const size_t chunk = runner.info().prefill_chunk;
    for (size_t done = 0, step = chunk * chunks; done < tokens.size(); done += step) {
      Batch batch = pages.batch_of(tokens.first(std::min(done + step, tokens.size())), done, chunk);
      body(batch);
    }
  }

  ModelRunner runner;
  EngineCore core;
  std::optional<int64_t> memory;
};

Engine::Engine(const ModelSource& model, const Options& options, const Progress& progress)
    : impl_(std::make_unique<Impl>(model, options, progress)) {}
Engine::Engine(Engine&&) noexcept = default;
Engine& Engine::operator=(Engine&&) noexcept = default;
Engine::~Engine() = default;

const ModelInfo& Engine::info() const { return impl_->runner.info(); }
std::string Engine::failure() const { return impl_->runner.failure(); }
bool Engine::idle() const { return impl_->core.idle(); }
Occupancy Engine::occupancy() const { return impl_->core.occupancy(); }
ExpertReads Engine::expert_reads() const { return impl_->runner.expert_reads(); }
ExpertShares Engine::expert_shares() const { return impl_->runner.device().expert_shares(); }
void Engine::check(const Request& request) const { const Generation checked(request, info()); }
RequestId Engine::submit(Request request) { return impl_->core.submit(std::move(request)); }
void Engine::cancel(RequestId request) { impl_->core.cancel(request); }
void Engine::pause(RequestId request, bool keep) { impl_->core.pause(request, keep); }
void Engine::resume(RequestId request) { impl_->core.resume(request); }
void Engine::set_priority(RequestId request, int priority) {
  impl_->core.set_priority(request, priority);
}
std::vector<Event> Engine::step() { return impl_->core.step(); }

DiskCacheTotals Engine::disk_cache_totals() const {
  const disk::Cache* cache = impl_->runner.disk_cache();
  return cache != nullptr ? cache->totals() : DiskCacheTotals();
}

void Engine::flush_disk_cache() const {
  if (disk::Cache* cache = impl_->runner.disk_cache()) cache->flush();
}

std::vector<Completion> Engine::generate(const std::vector<Request>& requests) {
  require(idle(), "generate needs an idle engine, but requests are queued");
  const RequestId first = impl_->core.next_id();
  std::vector<Completion> completions(requests.size());
  try {
    for (const Request& request : requests) submit(request);
    while (!idle()) {
      for (Event& event : step()) add_event(completions[event.request - first], event);
    }
  } catch (...) {
    for (RequestId id = first; id < impl_->core.next_id(); ++id) cancel(id);
    throw;
  }
  return completions;
}

std::vector<float> Engine::logits(std::span<const Token> tokens, const Progress& progress) {
  check_prompt(tokens, info(), 0);
  const int64_t count = std::ssize(tokens);
  const int64_t vocab = info().architecture.vocab_size;
  const int64_t bytes = count * vocab * int64_t{sizeof(float)};
  const int64_t allowed = impl_->memory.value_or(INT64_MAX) - resident_memory();
  require(bytes <= std::min(available_memory(), allowed), "the logits of ", count, " tokens need ",
          format_bytes(bytes), ", which is more memory than is available");

  std::vector<float> all;
  all.reserve(count * vocab);
  const auto take = [&](int, Logits& row) {
    const std::span<const float> logits = row.values();
    require(std::isfinite(max_magnitude(logits)), kNotFinite);
    all.insert(all.end(), logits.begin(), logits.end());
  };
  impl_->for_each_batch(tokens, impl_->runner.capacity().prompt_chunks, 0, [&](Batch& batch) {
    batch.output_rows.resize(batch.rows());
    std::iota(batch.output_rows.begin(), batch.output_rows.end(), 0);
    impl_->runner.run(batch, {take});
    if (progress) progress(batch.segments.back().length(), count);
  });
  return all;
}

std::vector<float> Engine::draft_logits(std::span<const Token> tokens, const Progress& progress) {
  const int drafts = info().draft_tokens;
  require(drafts > 0,
          "there are no draft logits: the model has no draft layer, or draft_tokens is 0");
  const int room = std::max(drafts, impl_->runner.drafter()->least_room());
  check_prompt(tokens, info(), room);
  require(tokens.size() > 1, "drafting needs at least 2 tokens");

  std::vector<float> all;
  const std::span<const Token> read = tokens.first(tokens.size() - 1);
  impl_->for_each_batch(read, 1, room + 1, [&](const Batch& batch) {
    impl_->runner.run(batch, {});
    const Segment& chunk = batch.segments[0];
    DraftJob job{chunk, tokens.first(chunk.length() + 1),
                 chunk.length() == std::ssize(read) ? drafts : 0};
    const auto take = [&](int, Logits& row) {
      const std::span<const float> logits = row.values();
      all.insert(all.end(), logits.begin(), logits.end());
      job.drafts.push_back(static_cast<Token>(std::ranges::max_element(logits) - logits.begin()));
    };
    impl_->runner.drafter()->propose({&job, 1}, {take});
    if (progress) progress(chunk.length(), std::ssize(read));
  });
  return all;
}

}  // namespace abyssal
