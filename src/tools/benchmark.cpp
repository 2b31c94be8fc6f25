#include "abyssal/benchmark.h"

#include <map>
#include <numeric>

#include "backend/host/host_backend.h"
#include "core/error.h"
#include "core/random.h"
#include "core/stopwatch.h"
#include "engine/fixed_pages.h"
#include "engine/model_runner.h"
#include "tools/profiler.h"

namespace abyssal {

namespace {

// Random tokens can't be guessed.
Options without_drafts(Options options) {
  require(options.draft_tokens.value_or(0) == 0,
          "the benchmark samples nothing, so it can't draft: time generation instead");
  options.draft_tokens = 0;
  return options;
}

}  // namespace

struct Benchmark::Impl {
  Impl(const ModelSource& model, const Options& options, const Progress& progress)
      : runner(model, without_drafts(options), progress) {}

  std::vector<Token> random_tokens(int count) {
    std::vector<Token> tokens(count);
    for (Token& token : tokens)
      token = static_cast<Token>(random_bits(0, draws++) % runner.info().architecture.vocab_size);
    return tokens;
  }

  // Calls body(batch) with one sequence's tokens from `begin` on, so many chunks at a time.
  template <typename Body>
  void for_each_batch(const FixedPages& pages, std::span<const Token> tokens, int begin, int chunks,
                      const Body& body) {
    const int chunk = runner.info().prefill_chunk;
    for (const auto end = static_cast<int>(tokens.size()); begin < end;) {
      Batch batch =
          pages.batch_of(tokens.first(std::min(begin + chunk * chunks, end)), begin, chunk);
      begin += batch.rows();
      if (begin == end) batch.output_rows = {batch.rows() - 1};
      body(batch);
    }
  }

  // Fills the KV cache, and returns how long the workload then takes. `profiler` may be null.
  double seconds_for(const Workload& workload, Profiler* profiler);

  std::vector<Profiler::Call> calls_of(const Workload& workload, ThreadPool* pool = nullptr) {
    Profiler profiler(runner, pool);
    seconds_for(workload, &profiler);
    return profiler.take_calls();
  }

  ModelRunner runner;
  std::optional<Workload> counted;
  std::vector<Profiler::Call> counted_calls;
  uint64_t draws = 0;
};

Benchmark::Benchmark(const ModelSource& model, const Options& options, const Progress& progress)
    : impl_(std::make_unique<Impl>(model, options, progress)) {}
Benchmark::Benchmark(Benchmark&&) noexcept = default;
Benchmark& Benchmark::operator=(Benchmark&&) noexcept = default;
Benchmark::~Benchmark() = default;

const ModelInfo& Benchmark::info() const { return impl_->runner.info(); }

ExpertReads Benchmark::expert_reads() const { return impl_->runner.expert_reads(); }
ExpertShares Benchmark::expert_shares() const { return impl_->runner.device().expert_shares(); }

double Benchmark::Impl::seconds_for(const Workload& workload, Profiler* profiler) {
  const ModelInfo& info = runner.info();
  require(workload.tokens >= 1 && workload.depth >= 0,
          "a workload needs at least 1 token, and a depth of 0 or more");
  require(workload.batch >= 1 && workload.batch <= info.max_sequences,
          "batch must be from 1 to max_sequences (", info.max_sequences, "), not ", workload.batch);
  const int page = runner.paging().page_tokens;
  const int64_t pages_each = ceil_div(int64_t{workload.depth} + workload.tokens, page);
  const int64_t context = workload.batch * pages_each * page;
  require(context <= info.max_context, "the workload needs a max_context of ", context, ", not ",
          info.max_context);

  const int end = workload.depth + workload.tokens;
  std::vector<FixedPages> sequences;
  std::vector<std::vector<Token>> tokens;
  for (int i = 0; i < workload.batch; ++i) {
    sequences.emplace_back(runner.capacity(), static_cast<int>(pages_each), i, workload.batch);
    tokens.push_back(random_tokens(end));
    for_each_batch(sequences[i], std::span(tokens[i]).first(workload.depth), 0, 1,
                   [&](const Batch& batch) { runner.write_random_kv(batch); });
  }

  const LogitsReader reader{[](int, Logits& logits) { logits.values(); }};
  const auto run = [&](const Batch& batch) {
    profiler != nullptr ? profiler->run(batch, reader) : runner.run(batch, reader);
  };
  const auto prefill = [&] {
    for (int i = 0; i < workload.batch; ++i)
      for_each_batch(sequences[i], tokens[i], workload.depth, runner.capacity().prompt_chunks, run);
  };
  const auto decode = [&] {
    for (int position = workload.depth; position < end; ++position) {
      Batch batch;
      for (int i = 0; i < workload.batch; ++i) {
        batch.output_rows.push_back(batch.rows());
        sequences[i].append_to(batch, std::span(tokens[i]).first(position + 1), position);
      }
      run(batch);
    }
  };
  runner.device().synchronize();
  return workload.phase == Phase::kPrefill ? seconds_taken(prefill) : seconds_taken(decode);
}

double Benchmark::tokens_per_second(const Workload& workload) {
  const double seconds = impl_->seconds_for(workload, nullptr);
  return workload.batch * workload.tokens / seconds;
}

std::vector<OperationProfile> Benchmark::profile(const Workload& workload,
                                                 const Ceilings& ceilings) {
  std::map<std::string, OperationProfile> by_name;
  for (const Profiler::Call& call : impl_->calls_of(workload)) {
    OperationProfile& profile = by_name[call.work.name];
    profile.operation = call.work.name;
    profile.calls += 1;
    profile.seconds += call.seconds;
    profile.bytes += call.work.bytes;
    profile.multiply_adds += call.work.multiply_adds();
    profile.least_seconds += call.work.least_seconds(ceilings);
  }
  std::vector<OperationProfile> sorted;
  sorted.reserve(by_name.size());
  for (const auto& [name, profile] : by_name) sorted.push_back(profile);
  std::ranges::sort(sorted, std::greater(), &OperationProfile::seconds);
  return sorted;
}

double Benchmark::ceiling(const Workload& workload, const Ceilings& ceilings) {
  if (impl_->counted != workload) impl_->counted_calls = impl_->calls_of(workload);
  impl_->counted = workload;
  double seconds = 0;
  for (const Profiler::Call& call : impl_->counted_calls) {
    // The others' inputs are in the processor's caches.
    if (call.work.multiply_adds() > 0) seconds += call.work.least_seconds(ceilings);
  }
  return workload.batch * workload.tokens / seconds;
}

std::vector<OperationTrace> Benchmark::trace(const Workload& workload) {
  auto* const host = dynamic_cast<HostBackend*>(&impl_->runner.device());
  require(host != nullptr && info().ranks == 1, "only one rank on a CPU can be traced");
  std::vector<OperationTrace> traces;
  for (Profiler::Call& call : impl_->calls_of(workload, &host->pool())) {
    double serial = call.seconds_before + call.seconds;
    for (const std::vector<double>& tasks : call.regions)
      serial -= std::reduce(tasks.begin(), tasks.end());
    traces.push_back({call.work.name, call.work.multiply_adds() > 0 ? call.work.bytes : 0, serial,
                      std::move(call.regions)});
  }
  return traces;
}

}  // namespace abyssal
