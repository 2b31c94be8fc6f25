#include <algorithm>
#include <cmath>
#include <numeric>

#include "abyssal/benchmark.h"
#include "backend/devices.h"
#include "core/error.h"
#include "core/random.h"
#include "core/stopwatch.h"
#include "core/system.h"
#include "engine/planner.h"
#include "formats/names.h"

namespace abyssal {
namespace {

constexpr int kFillRows = 512;

// One layer's two caches, full of random records, and random queries for them.
class Rig {
 public:
  Rig(const ModelConfig& config, Backend& backend, CacheFormat format, int tokens)
      : config_(config), backend_(backend), pages_(ceil_div(tokens, kPageTokens)) {
    const auto pages = static_cast<int>(pages_.size());
    const CacheSpec index_spec = index_cache_spec(config, format);
    const CacheSpec spec = cache_spec(config, format);
    const int64_t bytes =
        tokens * (backend.cache_bytes_per_token(spec) + backend.cache_bytes_per_token(index_spec));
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
    const IndexerConfig& indexer = config_.indexer;
    const int rank = config_.latent()->latent_rank;
    const int width = rank + config_.rope.width;
    const int rows = prepare(depth, next_n);
    const Owned<float> index_queries = random(rows, indexer.heads * indexer.width);
    const Owned<float> head_weights = random(rows, indexer.heads);
    const Owned<float> queries = random(rows, config_.heads * width);
    const Owned<float> out(backend_, rows, config_.heads * rank);
    const Owned<int32_t> selection(backend_, rows, indexer.top_k);

    const auto select = [&] {
      backend_.select(*index_cache_, {0, 1}, index_queries.view().split_heads(indexer.heads),
                      head_weights.view(), selection.view());
    };
    const auto attend = [&](IndexTensor chosen) {
      const Tensor heads = queries.view().split_heads(config_.heads);
      const float scale = 1 / std::sqrt(static_cast<float>(width));
      backend_.attend(*cache_, {0, 1},
                      {heads.columns(0, rank), heads.columns(rank, width - rank), scale, chosen},
                      out.view().split_heads(config_.heads));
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
    for (int keys = depth + 1; keys <= depth + rows; ++keys)
      pairs += keys > indexer.top_k ? keys : 0;
    return {depth,
            next_n,
            median(seconds[0]),
            median(seconds[1]),
            median(seconds[2]),
            pairs * indexer.heads * indexer.width};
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

  const ModelConfig& config_;
  Backend& backend_;
  std::vector<PageId> pages_;
  std::unique_ptr<Cache> cache_;
  std::unique_ptr<Cache> index_cache_;
  Batch batch_;
  uint64_t draws_ = 0;
};

}  // namespace

std::vector<AttentionTiming> time_attention(const ModelSource& model,
                                            const std::vector<int>& depths,
                                            const std::vector<int>& next_n, int repeats,
                                            const Options& options, const Progress& progress) {
  ModelFiles files(model, options, ModelFiles::Need::kConfig);
  require(files.config.indexer.top_k > 0, "a ", files.config.model_type,
          " model has no sparse attention to time");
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

  const std::unique_ptr<Backend> backend = make_backend(options);
  const std::string cache = plan_engine(files, options, *backend).cache;
  Rig rig(files.config, *backend, cache_format_named(cache).value(), tokens);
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
