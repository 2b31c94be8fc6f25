#include <algorithm>
#include <cmath>
#include <numeric>

#include "abyssal/benchmark.h"
#include "core/error.h"
#include "core/random.h"
#include "core/stopwatch.h"
#include "core/system.h"
#include "load/devices.h"
#include "load/plan.h"

namespace abyssal {
namespace {

constexpr int kFillRows = 512;

// One layer's two caches, full of random records, and random queries for them.
class Rig {
 public:
  Rig(const ModelConfig& config, Backend& backend, CacheFormat format, int tokens)
      : attention_(*config.attention), backend_(backend), pages_(ceil_div(tokens, kPageTokens)) {
    const auto pages = static_cast<int>(pages_.size());
    const std::vector<RecordSpec> caches = attention_.caches(0, format);
    const RecordSpec& spec = caches.at(0);
    const RecordSpec& index_spec = caches.at(1);
    const int64_t bytes = tokens * (backend.record_bytes(spec) + backend.record_bytes(index_spec));
    require(bytes <= backend.own_memory().value_or(available_memory()), "the cache would take ",
            format_bytes(bytes), ", which is more memory than is available");
    std::iota(pages_.begin(), pages_.end(), 0);
    backend.reserve(limits_of(config, kFillRows, pages * kPageTokens));
    cache_ = backend.make_cache(spec, pages);
    index_cache_ = backend.make_cache(index_spec, pages);
    for (int first = 0; first < tokens; first += kFillRows) {
      const int rows = prepare(first, std::min(kFillRows, tokens - first));
      const Owned<float> records = random(rows, spec.width());
      backend.write_cache(*cache_, records.view().columns(0, spec.first_width),
                          records.view().columns(spec.first_width, spec.second_width));
      backend.write_index_keys(*index_cache_, random(rows, index_spec.width()).view());
    }
  }

  AttentionTiming time(int depth, int next_n, int repeats) {
    const auto [top_k, index_heads] = attention_.sparsity();
    const int index_width = index_cache_->spec().width();
    const int rank = cache_->spec().first_width;
    const int width = cache_->spec().width();
    const int rows = prepare(depth, next_n);
    const Owned<float> index_queries = random(rows, index_heads * index_width);
    const Owned<float> head_weights = random(rows, index_heads);
    const Owned<float> queries = random(rows, attention_.heads() * width);
    const Owned<float> out(backend_, rows, attention_.heads() * rank);
    const Owned<int32_t> selection(backend_, rows, top_k);

    const auto select = [&] {
      backend_.select(*index_cache_, {0, 1}, index_queries.view().split_heads(index_heads),
                      head_weights.view(), selection.view());
    };
    const auto attend = [&](IndexTensor chosen) {
      const Tensor heads = queries.view().split_heads(attention_.heads());
      const float scale = 1 / std::sqrt(static_cast<float>(width));
      backend_.attend(*cache_, {0, 1},
                      {heads.columns(0, rank), heads.columns(rank, width - rank), scale, chosen},
                      out.view().split_heads(attention_.heads()));
    };
    const auto seconds_for = [&](const auto& work) {
      backend_.synchronize();
      return seconds_taken([&] {
        work();
        backend_.synchronize();
      });
    };
    // The three take turns, so that they share the machine's moods.
    std::vector<double> seconds[3];
    for (int run = 0; run <= repeats; ++run) {
      seconds[0].push_back(seconds_for(select));
      seconds[1].push_back(seconds_for([&] { attend(selection.view()); }));
      seconds[2].push_back(seconds_for([&] { attend({}); }));
    }
    const auto median = [](std::vector<double>& runs) {
      std::sort(runs.begin() + 1, runs.end());
      return runs[1 + (runs.size() - 1) / 2];
    };
    int64_t pairs = 0;
    for (int keys = depth + 1; keys <= depth + rows; ++keys) pairs += keys > top_k ? keys : 0;
    return {depth,
            next_n,
            median(seconds[0]),
            median(seconds[1]),
            median(seconds[2]),
            pairs * index_heads * index_width};
  }

 private:
  int prepare(int cached, int rows) {
    batch_ = {};
    batch_.append(std::vector<Token>(rows), cached, pages_);
    backend_.prepare(batch_);
    return rows;
  }

  Owned<float> random(int rows, int width) {
    Owned<float> tensor(backend_, rows, width);
    std::vector<float> values(int64_t{rows} * width);
    fill_random(++draws_, 1, values.data(), std::ssize(values));
    upload(backend_, values, tensor.view());
    return tensor;
  }

  const AttentionKind& attention_;
  Backend& backend_;
  std::vector<PageId> pages_;
  std::unique_ptr<KvCache> cache_;
  std::unique_ptr<KvCache> index_cache_;
  Batch batch_;
  uint64_t draws_ = 0;
};

}  // namespace

std::vector<AttentionTiming> time_attention(const ModelSource& model,
                                            const std::vector<int>& depths,
                                            const std::vector<int>& next_n, int repeats,
                                            const Options& options, const Progress& progress) {
  const Settings settings(options);
  const ModelFiles files(model, settings, ModelFiles::Need::kConfig);
  require(files.config.attention->sparsity().top_k > 0, "a ", files.config.model_type,
          " model has no sparse attention over single tokens to time: use --profile");
  require(repeats >= 1, "repeats must be at least 1, not ", repeats);
  int tokens = kMaxDecodeRows;
  for (const int depth : depths) {
    require(depth >= 0 && depth <= kMaxContext, "a depth must be from 0 to ", kMaxContext, ", not ",
            depth);
    tokens = std::max(tokens, depth + kMaxDecodeRows);
  }
  for (const int rows : next_n)
    require(rows >= 1 && rows <= kMaxDecodeRows, "next_n must be from 1 to ", kMaxDecodeRows,
            ", not ", rows);

  const std::unique_ptr<Backend> backend = make_backend(settings);
  Rig rig(files.config, *backend, choose_cache_format(settings, files.weights), tokens);
  std::vector<AttentionTiming> timings;
  for (const int depth : depths) {
    for (const int rows : next_n) {
      timings.push_back(rig.time(depth, rows, repeats));
      if (progress) progress(std::ssize(timings), std::ssize(depths) * std::ssize(next_n));
    }
  }
  return timings;
}

}  // namespace abyssal
