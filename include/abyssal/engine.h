#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "abyssal/info.h"
#include "abyssal/options.h"
#include "abyssal/request.h"

namespace abyssal {

/// A loaded model with its cache and its queue of requests. Use it from one thread at a time.
/// Engines share nothing, so a process may hold several.
class Engine {
 public:
  /// `progress` counts bytes of weights.
  explicit Engine(const ModelSource& model, const Options& options = {},
                  const Progress& progress = {});
  Engine(Engine&&) noexcept;
  Engine& operator=(Engine&&) noexcept;
  ~Engine();

  const ModelInfo& info() const;

  /// Runs the requests to their ends, as one batch. Throws if one fails. The engine must be idle.
  std::vector<Completion> generate(const std::vector<Request>& requests);

  /// Throws what `submit` would. Unlike most of the rest, it may be called while another thread
  /// steps.
  void check(const Request& request) const;
  /// Checks a request and queues it.
  RequestId submit(Request request);
  /// One forward pass over queued requests. A step inside a long prompt gives no event. If the
  /// device fails, it throws, and the next call gives the requests of that pass their errors.
  std::vector<Event> step();
  /// Drops a request and frees its cache. A finished or unknown one is ignored.
  void cancel(RequestId request);
  /// Leaves a request out of the steps until it is resumed, which changes none of its tokens. It
  /// frees its place and its cache, which it later recomputes. For a short pause it may `keep`
  /// both. A finished or unknown request is ignored.
  void pause(RequestId request, bool keep = false);
  void resume(RequestId request);
  /// Lower goes first, and every request starts at 0. A request that waits takes the place and the
  /// cache of those with a higher number, which then recompute theirs.
  void set_priority(RequestId request, int priority);
  /// No step has anything to do. Paused requests don't count.
  bool idle() const;
  Occupancy occupancy() const;
  /// Any thread may ask at any time. With several ranks, it is about rank 0.
  ExpertReads expert_reads() const;
  ExpertShares expert_shares() const;  ///< Likewise.
  /// Any thread may ask at any time.
  DiskCacheTotals disk_cache_totals() const;
  /// Waits until the pages computed so far are in `Options::disk_cache`, as the destructor does.
  /// Any thread may call it at any time.
  void flush_disk_cache() const;
  /// Why no step can ever succeed again, or empty: a file that is still in use has changed, the
  /// device has faulted, or the ranks' job has failed. It is cheap, and any thread may ask at any
  /// time.
  std::string failure() const;

  /// Row-major [tokens, vocab_size]: row i predicts token i + 1. `progress` counts tokens.
  /// Queued requests are kept, but the cache is not: they recompute theirs.
  std::vector<float> logits(std::span<const Token> tokens, const Progress& progress = {});

  /// Row-major [info().draft_tokens, vocab_size]: the draft layer's logits for the tokens that
  /// would follow these, where each row takes the likeliest token of the one before as given.
  std::vector<float> draft_logits(std::span<const Token> tokens, const Progress& progress = {});

  struct Impl;  ///< Private to the library.

 private:
  std::unique_ptr<Impl> impl_;
};

}  // namespace abyssal
